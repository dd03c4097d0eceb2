import asyncio

from actors.api.inputs.tenancy import FairSemaphore


async def test_a_tenant_may_hold_every_place_and_another_gets_the_first_that_is_free():
    semaphore, entered, finish = FairSemaphore(2), [], asyncio.Event()

    async def work(tenant):
        async with semaphore.hold(tenant):
            entered.append(tenant)
            await finish.wait()

    tenants = ["greedy"] * 100 + ["gone", "gone", "modest"]
    tasks = [asyncio.create_task(work(tenant)) for tenant in tenants]
    await asyncio.sleep(0)
    assert entered == ["greedy"] * 2
    for task in tasks[100:102]:
        task.cancel()
    finish.set()
    await asyncio.wait(tasks)
    assert entered.index("modest") == 2

    await asyncio.wait_for(work("gone"), 60)  # its cancelled waits left nothing taken

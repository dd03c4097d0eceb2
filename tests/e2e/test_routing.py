from tests.e2e.harness import chat, client_of, counter, picture, until


async def test_cache_aware_finds_each_image_at_the_prefill_replica_that_had_it(tiny):
    images = [picture() for _ in range(3)]
    with tiny("router.policy=cache_aware", "prefill.replicas=2") as server:
        client = client_of(server)
        model = client.models.list().data[0].id

        def cached(question, image):
            messages = chat(question, image)["messages"]
            usage = client.chat.completions.create(
                model=model, messages=messages, max_tokens=1
            ).usage
            return usage.prompt_tokens_details.cached_tokens

        assert [cached("What is it?", image) for image in images] == [0, 0, 0]
        assert all(cached("Read it out.", image) >= 64 for image in images)
        for prefill in ("prefill-0", "prefill-1"):
            await until(lambda prefill=prefill: counter(server, prefill, "prefix_queries"))

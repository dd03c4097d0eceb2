"""The decoder processes. Only those that a pool of the test's own started are signalled."""

import asyncio
import os
import signal

import pytest

from actors.api.errors import ApiError
from actors.api.inputs.decoder.messages import PdfJob, Setup
from actors.api.inputs.decoder.pool import DecoderPool
from supervisor.process.auxiliary import Auxiliaries
from supervisor.runtime.clock import AwakeClock
from tests.actors.api.inputs.decoder.files import pdf, slow_pdf, text_page

SOUND = pdf(text_page("one"), text_page("two"))


@pytest.fixture
async def auxiliaries():
    yield (auxiliaries := Auxiliaries("api-0", AwakeClock()))
    await auxiliaries.close()


async def decode(pool, data, opened=None):
    async with pool.open(PdfJob(), data, "file", "") as file:
        if opened:
            opened.set()
        return [await file.next_picture() for _ in range(file.opened.pictures)]


async def decoding_slowly(pool):
    task = asyncio.create_task(decode(pool, slow_pdf(), opened := asyncio.Event()))
    await opened.wait()
    return task


async def test_one_process_serves_file_after_file_however_each_ends(auxiliaries):
    pool = DecoderPool(auxiliaries)
    pages = await decode(pool, SOUND)
    with pytest.raises(ApiError, match="file is a damaged PDF") as refusal:
        await decode(pool, SOUND[:-200])
    assert (refusal.value.status, refusal.value.code) == (400, "invalid_file")
    async with pool.open(PdfJob(), SOUND, "file", ""):
        pass
    assert await decode(pool, SOUND) == pages
    assert [child.status().restarts for child in auxiliaries.children] == [0]


@pytest.mark.parametrize(
    ("setup", "words"),
    [(Setup(step_cpu_s=1), "one page or frame takes over 1 s"), (Setup(file_cpu_s=1), "it takes")],
)
async def test_a_file_that_hangs_the_decoder_is_refused(auxiliaries, setup, words):
    with pytest.raises(ApiError, match=words) as refusal:
        await decode(DecoderPool(auxiliaries, setup), slow_pdf())
    assert refusal.value.status == 400


@pytest.mark.parametrize(("number", "status"), [(signal.SIGSEGV, 400), (signal.SIGKILL, 503)])
async def test_a_decoders_death_costs_its_own_request_alone(auxiliaries, number, status):
    pool = DecoderPool(auxiliaries, Setup(step_cpu_s=3600))
    doomed = await decoding_slowly(pool)
    async with pool.open(PdfJob(), SOUND, "file", "") as other:
        os.kill(auxiliaries.children[0].status().pid, number)
        with pytest.raises(ApiError) as error:
            await doomed
        assert error.value.status == status
        assert len(await decode(pool, SOUND)) == 2
        assert (await other.next_picture()).startswith(b"\x89PNG")


async def test_a_client_that_leaves_frees_the_decoder(auxiliaries):
    pool = DecoderPool(auxiliaries, Setup(step_cpu_s=3600))
    task = await decoding_slowly(pool)
    process = auxiliaries.children[0].process()
    task.cancel()
    await process.reaped()
    assert len(await decode(pool, SOUND)) == 2

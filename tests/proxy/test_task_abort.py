import asyncio

import pytest

from sidecar.proxy.task_abort import TaskAbort


class First(Exception):
    pass


class Second(Exception):
    pass


async def blocked():
    """A task that waits inside two blocks, and its abort. It returns what the inner block caught."""
    made = asyncio.get_running_loop().create_future()

    async def work():
        abort = TaskAbort()
        made.set_result(abort)
        with abort:
            try:
                with abort:
                    await asyncio.Event().wait()
            except (First, Second) as error:
                await asyncio.sleep(0)  # the task is as good as new
                return type(error), asyncio.current_task().cancelling()

    return asyncio.create_task(work()), await made


async def test_the_innermost_block_gets_the_error_and_the_task_goes_on():
    task, abort = await blocked()
    abort.throw(First())
    assert await task == (First, 0)


@pytest.mark.parametrize(("is_urgent", "caught"), [(True, Second), (False, First)])
async def test_only_an_urgent_error_replaces_one_that_is_on_its_way(is_urgent, caught):
    task, abort = await blocked()
    abort.throw(First())
    abort.throw(Second(), is_urgent=is_urgent)
    assert await task == (caught, 0)


@pytest.mark.parametrize("also_throws", [False, True])
async def test_a_client_that_leaves_is_never_mistaken_for_an_error(also_throws):
    task, abort = await blocked()
    task.cancel()
    if also_throws:
        abort.throw(First())
    await asyncio.wait([task])
    assert task.cancelled()


async def test_outside_a_block_nothing_is_thrown():
    TaskAbort().throw(First())
    assert asyncio.current_task().cancelling() == 0

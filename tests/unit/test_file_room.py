import asyncio

from lazybridge_worker.runtime.file_room import MOST_BYTES, FileRoom


def test_files_in_flight_stay_under_the_cap_in_order_and_a_larger_one_goes_alone():
    sizes, in_flight, seen = [MOST_BYTES // 3] * 4 + [2 * MOST_BYTES, 1], [], []

    async def send(room, size):
        async with room.taking(size):
            in_flight.append(size)
            seen.append((size, len(in_flight)))
            await asyncio.sleep(0)
            in_flight.remove(size)

    async def send_all():
        room = FileRoom()
        await asyncio.gather(*(send(room, size) for size in sizes))

    asyncio.run(send_all())
    assert seen == list(zip(sizes, [1, 2, 3, 1, 1, 1], strict=True))

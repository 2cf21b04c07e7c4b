"""Arrays as programs really have them."""

import ml_dtypes
import numpy
import pytest

import rdmad
from tests.support.pairs import pair

NOT_IN_C_ORDER = pytest.mark.parametrize(
    "rearranged",
    [numpy.transpose, numpy.asfortranarray, numpy.flip, lambda array: array[:, ::2]],
    ids=["transposed", "Fortran", "flipped", "strided"],
)


@NOT_IN_C_ORDER
@pytest.mark.parametrize("dtype", ["i4", ml_dtypes.bfloat16])
async def test_an_array_that_is_not_in_c_order_moves_in_its_logical_order(rearranged, dtype):
    whole = numpy.arange(24).reshape(4, 6).astype(dtype)
    array = rearranged(whole)
    by_message, by_read = (rearranged(numpy.zeros_like(whole)) for _ in range(2))
    memory = bytearray(array.nbytes)
    async with pair() as (near, far), far.expose(memory, writable=True) as window:
        for message in (array, [array]):
            await near.send(message)
        assert await far.recv() == array.tobytes("C")
        await near.write_many(window.token, array, [(0, 0, 8)])
        assert memory[:8] == array.tobytes("C")[:8]
        await near.write(window.token, array)
        assert memory == array.tobytes("C")
        assert await far.recv_into(by_message) == await near.read_into(window.token, by_read) == array.nbytes
    assert by_message.tolist() == by_read.tolist() == array.tolist()


async def test_a_short_message_leaves_the_rest_of_such_an_array_as_it_was():
    array = numpy.full((2, 3), 9, "u1").T
    async with pair() as (near, far):
        await near.send(b"\1\2\3")
        assert await far.recv_into(array) == 3
    assert array.tolist() == [[1, 2], [3, 9], [9, 9]]


@NOT_IN_C_ORDER
async def test_calls_that_use_memory_in_place_refuse_it(rearranged):
    array = rearranged(numpy.zeros((4, 6)))
    async with pair() as (near, far), far.expose(bytes(8)) as window:
        for call in (far.expose, rdmad.register, lambda array: near.read_many(window.token, array, [(0, 0, 8)])):
            with pytest.raises(ValueError, match="ascontiguousarray"):
                await call(array)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, "datetime64[s]"])
@pytest.mark.parametrize("shape", [(), (2, 3)])
async def test_types_that_the_buffer_protocol_has_no_name_for_are_taken(dtype, shape):
    array = numpy.full(shape, 3).astype(dtype)
    by_message, by_read = numpy.zeros_like(array), numpy.zeros_like(array)
    async with pair() as (near, far), far.expose(array) as window:
        await far.send(array)
        assert await near.recv_into(by_message) == await near.read_into(window.token, by_read) == array.nbytes
    assert by_message.tobytes() == by_read.tobytes() == array.tobytes()


async def test_an_array_of_strings_that_live_elsewhere_is_refused():
    async with pair() as (near, _):
        with pytest.raises(TypeError):
            await near.send(numpy.array(["text"], dtype=numpy.dtypes.StringDType()))

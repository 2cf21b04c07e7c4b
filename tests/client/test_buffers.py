"""Arrays as programs really have them."""

import warnings

import ml_dtypes
import numpy
import pytest

import rdmad
from tests.support.pairs import pair


async def test_an_array_that_is_not_in_c_order_moves_in_memory_order_with_a_warning_at_the_callers_line():
    transposed = numpy.arange(6).reshape(2, 3).T

    def warned():
        return pytest.warns(RuntimeWarning, match="ascontiguousarray")

    async with pair() as (near, far):
        with warned() as caught:
            await near.send(transposed)
        assert [each.filename for each in caught] == [__file__]
        assert await far.recv() == transposed.tobytes("F")
        with warned():
            window = await far.expose(transposed, writable=True)
        assert await near.read(window.token) == transposed.tobytes("F")
        await far.send(b"")
        for call in (near.recv_into, rdmad.register):
            with warned():
                result = await call(transposed)
        await result.close()
        for call in (near.read_into, near.write):
            with warned():
                await call(window.token, transposed)
        with warnings.catch_warnings(action="error"):
            await near.send(numpy.ones((5, 1), order="F"))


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

"""Numba's bounds checks pass over `array.flat[i]`, which is how most kernels reach their arrays."""

from numba.core import cgutils
from numba.np import arrayobj

from jitnet.core import cache


def check_flat_indices_too():
    unchecked = arrayobj.make_array_flat_cls

    def checked(kind):
        class Checked(unchecked(kind)):
            def getitem(self, context, builder, array_type, array, index):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
                return super().getitem(context, builder, array_type, array, index)

            def setitem(self, context, builder, array_type, array, index, value):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
                super().setitem(context, builder, array_type, array, index, value)

        return Checked

    arrayobj.make_array_flat_cls = checked
    cache._SOURCES["jitnet.core.compile"] += "# with flat indices checked"

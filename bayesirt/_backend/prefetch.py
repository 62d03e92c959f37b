"""A cache hint for kernels that read a large array at irregular indices."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from bayesirt._backend.simd import intrinsic

# The arguments of `llvm.prefetch`: for reading, into all cache levels, as data.
_PREFETCH_OPTIONS = 0, 3, 1


@intrinsic
def prefetch_element(_typing_context: Any, array: Any, offset: Any) -> Any:
    """Start loading the element at the flat index `offset` of a contiguous `array`. It need not exist."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, _PREFETCH_OPTIONS)])

    return types.void(array, types.intp), generate_code

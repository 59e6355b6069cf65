"""The one way to give kernels an operation that numba lacks: a Python function, with the LLVM code that stands for it.

The function itself runs outside kernels and with the JIT off, so it is also the operation's definition.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model


class VectorType(types.Type):  # type: ignore[misc]
    """numba's type for one of LLVM's generic vectors."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(
            manager,
            vector_type,
            ir.VectorType(manager.lookup(vector_type.dtype).get_value_type(), vector_type.lane_count),
        )


class CallSite:
    """A call that is being lowered to LLVM. Its arguments are identified by position."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.argument_types, self.arguments = context, builder, signature.args, values
        self.return_type = signature.return_type

    def get_int64_argument(self, position: int) -> Any:
        """Return the argument at `position`, cast to int64."""
        return self.context.cast(self.builder, self.arguments[position], self.argument_types[position], types.int64)

    def get_element_pointer(self, position: int, index: Any, element_type: Any = None) -> Any:
        """Return a pointer to element `index` of the flat array at `position`, cast to `element_type` if given."""
        start = self.context.make_array(self.argument_types[position])(
            self.context, self.builder, self.arguments[position]
        ).data
        address = self.builder.gep(start, [index])
        return self.builder.bitcast(address, element_type.as_pointer()) if element_type else address

    def get_vector_argument(self, position: int, vector_type: Any) -> Any:
        """Return the argument at `position`, broadcast to `vector_type` if it is a scalar."""
        if isinstance(self.argument_types[position], VectorType) or not isinstance(vector_type, VectorType):
            return self.arguments[position]
        value = self.context.cast(
            self.builder, self.arguments[position], self.argument_types[position], vector_type.dtype
        )
        first = self.builder.insert_element(self.context.get_value_type(vector_type)(None), value, cgutils.int32_t(0))
        return self.emit_shuffle(first, first, [0] * vector_type.lane_count)

    def emit_shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        """Emit a vector of the `lanes` of `first` and `second` concatenated."""
        return self.builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(lanes))(list(lanes)))

    def emit_call(self, name: str, return_type: Any, *values: Any, **options: Any) -> Any:
        """Emit a call to the LLVM intrinsic or C library function `name`."""
        function_type = ir.FunctionType(return_type, [value.type for value in values])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, function_type, name), values, **options
        )


def instruction[Function: Callable[..., Any]](
    infer_result: Callable[..., Any], generate: Callable[[CallSite], Any], *forms: tuple[Any, ...]
) -> Callable[[Function], Function]:
    """In a kernel, a call of the function becomes the code that `generate` emits.

    `infer_result` maps the arguments' types to the result's, or to anything else if they do not match.
    A function that numba knows, such as an operator, needs `forms`: the argument classes that this code handles.
    """

    def resolve_signature(_: Any, argument_types: Any, keyword_types: Any) -> Any:
        return (
            return_type(*argument_types)
            if isinstance(return_type := infer_result(*argument_types), types.Type)
            else None
        )

    def lower_call(context: Any, *rest: Any) -> Any:
        value = generate(CallSite(context, *rest))
        return context.get_dummy_value() if value is None else value

    def register_function(function: Function) -> Function:
        template = type(
            function.__name__, (AbstractTemplate,), {"generic": resolve_signature, "key": staticmethod(function)}
        )
        infer_global(function, types.Function(template))
        for form in forms or [(types.VarArg(types.Any),)]:
            lower_builtin(function, *form)(lower_call)
        return function

    return register_function

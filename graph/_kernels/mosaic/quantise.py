"""One pass that scales a half matrix, rounds it to FP8, and writes it both as it lies and transposed."""

from typing import Any

import jax
from jax import Array, lax

from ..._compat import mosaic_load
from .. import hopper
from ..float8 import TILE
from ..terms import FLOAT
from .registers import MATRIX, PANEL, Ref, divided, mg, pl, tiled_buffers


def both_layouts(x: Array, factor: Array, dtype: Any) -> list[Array]:
    """`x * factor` and its transpose. Whole tiles must cover `x`."""
    across = x.shape[1] // TILE

    def kernel(source: Ref, number: Ref, *refs: Ref) -> None:
        plain, transposed, tile, plain_tile, transposed_tile, loaded = refs
        rows, columns = (pl.ds(i * TILE, TILE) for i in divided(lax.axis_index("block"), across))
        mg.copy_gmem_to_smem(source.at[rows, columns], tile, loaded)
        scale = number[0]
        mg.barrier_wait(loaded)
        for start in range(0, TILE, PANEL):
            part = pl.ds(start, PANEL)
            plain_tile[part] = (tile[part].astype(FLOAT) * scale).astype(dtype)
            # The hardware transposes only 16-bit numbers, so these are read again and rounded after that.
            view = tile.at[:, part].transpose((1, 0))
            turned = mg.layout_cast(mosaic_load(view, mg.Layout.WGMMA_TRANSPOSED, optimized=True), MATRIX)
            transposed_tile[part] = (turned.astype(FLOAT) * scale).astype(dtype)
        mg.commit_smem()
        mg.copy_smem_to_gmem(plain_tile, plain.at[rows, columns])
        mg.copy_smem_to_gmem(transposed_tile, transposed.at[columns, rows])
        mg.wait_smem_to_gmem(0, wait_read_only=not hopper.INTERPRET)

    call = mg.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(shape, dtype) for shape in (x.shape, x.shape[::-1])],
        scratch_types=[
            *(tiled_buffers((TILE, TILE), each) for each in (x.dtype, dtype, dtype)),
            mg.Barrier(),
        ],
        grid=(x.size // TILE**2,),
        grid_names=("block",),
        kernel_name="quantise",
        interpret=hopper.INTERPRET,
        compiler_params=mg.CompilerParams(
            unsafe_no_auto_barriers=True,  # No thread reads what another has stored.
            reduction_scratch_bytes=0,
            lowering_semantics=mg.LoweringSemantics.Lane,
        ),
    )
    return list(call(x, factor.reshape(1)))

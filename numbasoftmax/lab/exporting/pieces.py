"""What a page copies, beside the pieces of `ladder/warp.py`. Each line here is one of its 200.

`page.py` sets the constants, and renames the type for float64. It keeps a line that ends in
a mark such as "# if values" only on the pages that need it: `Page.adapted` says which. It
leaves out the annotations, so each signature stays on one line.
"""

import collections
import math
import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda, types
from numpy import float32, uint32

from numbasoftmax.lab.ladder.warp import load16, store16, warp_reduce

DTYPE, COLUMNS, WIDTH, THREADS, ROWS = "float32", 1024, 4, 32, 4

inline = cuda.jit(device=True, forceinline=True)
LOWEST = np.finfo(float32).min  # a maximum starts here, since -inf - -inf would be NaN


def ptx(line: str, registers: str) -> Any:
    """A line of PTX as a function of numbers. `registers` has the result's type, then theirs."""
    kinds = {"f": types.float32, "d": types.float64, "h": types.uint16}
    result, *arguments = (kinds[each[-1]] for each in registers.split(","))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        values = [builder.extract_value(args[0], n) for n in range(len(arguments))]
        kind = ir.FunctionType(context.get_value_type(result), [value.type for value in values])
        return builder.asm(kind, line, registers, values, False)

    return cuda.extending.intrinsic(lambda _, *given: (result(types.Tuple(arguments)), emit))


widen = ptx("mov.b32 $0, {0, $1};", "=f,h")  # a bfloat16 is the top half of a float32
narrow = ptx("cvt.rn.bf16.f32 $0, $1;", "=h,f")  # rounds to a bfloat16; it needs sm_80
quotient = ptx("div.full.f32 $0, $1, $2;", "=f,f,f")  # within 2 last places, and quicker than /
# Values are compared below, so no product may be fused into a sum, which would skip its rounding.
plus = ptx("add.rn.f32 $0, $1, $2;", "=f,f,f")
exp2 = ptx("ex2.approx.ftz.f32 $0, $1;", "=f,f")  # the hardware's own exponential
exp = inline(lambda x: exp2(x * float32(1.4426950408889634)))
where = inline(lambda condition, yes, no: yes if condition else no)
weighted = inline(lambda w, v: w * where(w == 0, w, v))  # 0 where w is 0, even beside inf or NaN
floored = inline(lambda x: max(LOWEST, x))  # -inf becomes finite, so that 0 times it is 0
# log(t). A total close to 1 has a single maximum, and `rest` is all that it has above 1.
log_total = inline(lambda t, rest: math.log1p(rest if 0.5 < t < 1.5 else t - float32(1)))
at = inline(lambda values, row: values[row] if len(values) > 1 else values[0])  # or one for all
Part = collections.namedtuple("Part", "row columns head tail lane threads tile places")


@inline
def row_reduce(value: float32, combine: Any, threads: int) -> float32:
    """The same for any power of two of threads. All the threads of the block must call it."""
    value, thread, warps = warp_reduce(value, combine, threads), cuda.threadIdx.x, threads // 32
    if warps > 1:  # each warp leaves its result in shared memory, and then combines its row's
        results = cuda.shared.array(32, float32)
        if thread & 31 == 0:
            results[uint32(thread) // 32] = value
        cuda.syncthreads()
        value = results[uint32(thread) // threads * warps + uint32(thread) % warps]
        cuda.syncthreads()  # before the next call writes there
    return warp_reduce(value, combine, warps)


@inline
def partition(count: Any, width: int, threads: int, rows: int, tile: int) -> Part:
    """This thread's part of a row. On the 16-byte grid, a row is a head, vectors and a tail."""
    row = np.int64(uint32(cuda.blockIdx.x) * rows + uint32(cuda.threadIdx.x) // threads)
    columns = uint32(width if row < count else 0)  # spare threads must stay for the shuffles
    head, lane = min(uint32(-row * width & WIDTH - 1), columns), uint32(cuda.threadIdx.x) % threads
    tail, places = columns - uint32(columns - head) % WIDTH, tile + (2 * WIDTH - 3) // threads + 1
    return Part(np.uint64(min(row, count - 1)), columns, head, tail, lane, threads, tile, places)


@inline
def locate(part: Part, k: int) -> tuple[Any, Any]:
    """The column at place k of a tile, and whether it exists. Neighbours get adjacent vectors."""
    if k < part.tile:
        first = part.head + part.lane * WIDTH + k // WIDTH * WIDTH * part.threads
        return np.int64(first + k % WIDTH), uint32(first) < uint32(part.tail)
    end = (k - part.tile) * part.threads + part.lane  # the last places are for head and tail
    column = uint32(end if end < part.head else end - part.head + part.tail)
    return np.int64(column), column < part.columns


@inline
def load_tile(values: Any, array: Any, part: Part, fill: float) -> None:
    """No load waits for another, so all are in flight at once. Empty places get the fill."""
    row = array[part.row] if array.ndim == 2 else array  # one vector may serve all rows
    stored, on_grid = cuda.local.array(128, array.dtype), array.ndim == 2 or part.head == 0
    stored[:] = narrow(fill)
    for k in range(0, part.tile, WIDTH):
        column, inside = locate(part, k)
        if inside and not on_grid:  # a shared row cannot follow each row's head  # if shared
            for j in range(WIDTH):  # if shared
                stored[k + j] = row[column + j]  # if shared
        load16(stored, k, row, column, inside & on_grid)
    for k in range(part.tile, part.places):
        stored[k] = row[locate(part, k)[0]] if locate(part, k)[1] else stored[k]
    for k in range(part.places):
        values[k] = widen(stored[k])


@inline
def store_tile(values: Any, array: Any, part: Part) -> None:
    if array.ndim == 1:  # the gradient of a shared row is a sum over all rows  # if sums
        for k in range(part.places):  # if sums
            if locate(part, k)[1]:  # if sums
                cuda.atomic.add(array, locate(part, k)[0], values[k])  # if sums
        return  # if sums
    stored = cuda.local.array(128, array.dtype)
    for k in range(part.places):
        stored[k] = narrow(values[k])
    for k in range(0, part.tile, WIDTH):
        store16(stored, k, array[part.row], *locate(part, k))
    for k in range(part.tile, part.places):
        if locate(part, k)[1]:
            array[part.row, locate(part, k)[0]] = stored[k]


@cuda.jit
def round_sums(sums: Any, array: Any) -> None:
    for column in range(cuda.grid(1), len(sums), cuda.gridsize(1)):
        array[column] = narrow(float32(sums[column]))


def view(name: str, array: Any, dtypes: str, shapes: Any) -> Any:
    """Check an array, and give it to Numba. `shapes` maps each that it may have to a flat one."""
    face, here = getattr(array, "__cuda_array_interface__", None), cuda.get_current_device().id
    if not face or (dtype := str(array.dtype).removeprefix("torch.")) not in dtypes.split():
        raise TypeError(f"{name} must be a GPU array of Numba, CuPy or PyTorch, of type {dtypes}")
    gpu = getattr(device := getattr(array, "device", None), "index", getattr(device, "id", here))
    packed = getattr(array, "is_c_contiguous", lambda: not face.get("strides"))()
    if not packed or face["shape"] not in shapes or gpu != here:
        raise ValueError(f"{name} must be contiguous, on GPU {here}, of a shape in {[*shapes]}")
    flat = {"shape": shapes[face["shape"]], "typestr": dtype.replace("bfloat", "uint")}
    return cuda.from_cuda_array_interface(face | flat, owner=array, sync=False)


def launch(kernel: Any, rows: dict[str, Any], values: Any, are_rows: Any) -> tuple[Any, ...]:
    """Check the arguments, make results of the rows' kind, and run the kernel on their stream."""
    shape = tuple(np.shape(like := max(rows.values(), key=np.ndim)))
    if not shape or not 1 <= shape[-1] <= COLUMNS:
        raise ValueError(f"the shape is {shape}, but the last axis must be 1 to {COLUMNS} long")
    count, torch = math.prod(shape[:-1]), hasattr(like, "new_empty") and sys.modules["torch"]
    flat = {shape[-1:]: shape[-1:], shape: (count, shape[-1])}, {shape[:-1]: (count,)}
    arrays, made, sums = [view(name, row, DTYPE, flat[0]) for name, row in rows.items()], [], []
    face = like.__cuda_array_interface__
    handle = torch.cuda.current_stream().cuda_stream if torch else face.get("stream")
    stream = getattr(like, "stream", handle and cuda.external_stream(handle)) or 0
    empty = like.new_empty if torch else type(like) if hasattr(like, "get") else cuda.device_array
    for k, array in enumerate(arrays):
        if array.__cuda_array_interface__["data"][0] % 16:  # a slice may start off the grid
            arrays[k] = cuda.device_array_like(array)
            arrays[k].copy_to_device(array, stream)
    for name, value, kind, dtypes in values:  # one number for all rows, or an array  # if values
        if isinstance(value, int) and abs(value) < 2**24 and kind is not int:  # if exact
            value = float(value)  # no other integer is sure to stay exact  # if exact
        plain = np.isscalar(value) and np.asarray(value).dtype.name in dtypes.split()  # if values
        arrays.append((kind(value),) if plain else view(name, value, dtypes, flat[1]))  # if values
    for is_row in are_rows:
        own, dtype = (shape, DTYPE) if is_row else (shape[:-1], "float32")  # if nosums
        own, dtype = tuple([*rows.values()][len(made) - len(are_rows)].shape), DTYPE  # if sums
        made.append(empty(own, dtype=getattr(torch, dtype) if torch else dtype))
        arrays.append(view("the result", made[-1], dtype, flat[not is_row]))
        if own != shape:  # the rows add to float64 sums, which are then rounded  # if sums
            sums.append((cuda.to_device(np.zeros(own), stream), arrays.pop()))  # if sums
            arrays.append(sums[-1][0])  # if sums
    if count:
        kernel[math.ceil(count / ROWS), THREADS * ROWS, stream](count, shape[-1], *arrays)
    for pair in sums:  # if sums
        round_sums[128, 128, stream](*pair)  # if sums
    return tuple(each.bind(stream) if empty is cuda.device_array else each for each in made)

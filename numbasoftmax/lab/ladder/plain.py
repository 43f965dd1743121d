"""More of the GPU's rungs. Each is whole on its page, in plain `numba.cuda`."""

import math

from numpy import float32, uint32, uint64

from numbasoftmax import lab
from numbasoftmax.gpu.toolchain import cuda
from numbasoftmax.lab.examples import plain_softmax
from numbasoftmax.lab.workbench.variant import Matrix


@lab.kernel(dtype="float32", widest=lambda tile: 32 * tile)
def warp_per_row(x: Matrix, y: Matrix, threads: int = 32, rows: int = 8, tile: int = 4) -> None:
    """A short row cannot keep a block busy. A warp takes each, and needs no barrier."""
    row, lane, columns = cuda.grid(1) // threads, cuda.laneid, x.shape[1]
    if row >= x.shape[0]:
        return
    values, peak = cuda.local.array(tile, float32), float32(-math.inf)
    for k in range(tile):
        column = 32 * k + lane
        values[k] = x[row, column] if column < columns else float32(-math.inf)
        peak = max(peak, values[k])
    for distance in (16, 8, 4, 2, 1):
        peak = max(peak, cuda.shfl_xor_sync(0xFFFFFFFF, peak, distance))

    total = float32(0)
    for k in range(tile):
        values[k] = math.exp(values[k] - peak)
        total += values[k]
    for distance in (16, 8, 4, 2, 1):
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, distance)

    scale = float32(1) / total
    for k in range(tile):
        if 32 * k + lane < columns:
            y[row, 32 * k + lane] = values[k] * scale


@lab.kernel(dtype="bfloat16", widest=lambda threads, tile: threads * tile)
def packed_loads(x: Matrix, y: Matrix, threads: int = 128, tile: int = 32) -> None:
    """Four bfloat16 values travel in one word. Each is the top half of a float32."""
    row, thread, columns = cuda.blockIdx.x, cuda.threadIdx.x, x.shape[1]
    values, packed = cuda.local.array(tile, float32), columns % 4 == 0
    if packed:
        words = x[row].view(uint64)
        for k in range(0, tile, 4):
            place = k // 4 * threads + thread
            word = words[place] if place < len(words) else uint64(0xFF80FF80FF80FF80)  # 4 of -inf
            for j in range(4):
                values[k + j] = uint32(word >> uint64(16 * j) << uint64(16)).view(float32)
    else:  # rows start off the words' grid
        for k in range(tile):
            column = k * threads + thread
            values[k] = float32(x[row, column]) if column < columns else float32(-math.inf)

    # Each warp sums below its own peak, so that one barrier serves both reductions.
    own_peak, total = float32(-3.4e38), float32(0)
    for k in range(tile):
        own_peak = max(own_peak, values[k])
    for distance in (16, 8, 4, 2, 1):
        own_peak = max(own_peak, cuda.shfl_xor_sync(0xFFFFFFFF, own_peak, distance))
    for k in range(tile):
        values[k] = math.exp(values[k] - own_peak)
        total += values[k]
    for distance in (16, 8, 4, 2, 1):
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, distance)
    peaks = cuda.shared.array(32, float32)
    totals = cuda.shared.array(32, float32)
    if cuda.laneid == 0:
        peaks[thread // 32], totals[thread // 32] = own_peak, total
    cuda.syncthreads()
    peak, total = own_peak, float32(0)
    for warp in range(threads // 32):
        peak = max(peak, peaks[warp])
    for warp in range(threads // 32):
        total += totals[warp] * math.exp(peaks[warp] - peak)
    scale = math.exp(own_peak - peak) / total

    if packed:
        words = y[row].view(uint64)
        for k in range(0, tile, 4):
            place, word = k // 4 * threads + thread, uint64(0)
            for j in range(4):
                bits = min(float32(values[k + j] * scale).view(uint32), uint32(0x7FC00000))  # NaN
                word |= uint64(uint32(bits + uint32(0x8000))) >> uint64(16) << uint64(16 * j)
            if place < len(words):
                words[place] = word
    else:
        for k in range(tile):
            if k * threads + thread < columns:
                y[row, k * threads + thread] = values[k] * scale


@lab.kernel(
    reference=plain_softmax.backward, dtype="float32", widest=lambda threads, tile: threads * tile
)
def backward_pass(dy: Matrix, x: Matrix, dx: Matrix, threads: int = 256, tile: int = 16) -> None:
    """The gradient is `y * (dy - sum(y * dy))`. It forms `y` again, and both sums share a pass."""
    row, thread, columns = cuda.blockIdx.x, cuda.threadIdx.x, x.shape[1]
    values, slopes = cuda.local.array(tile, float32), cuda.local.array(tile, float32)
    own_peak, total, dot = float32(-3.4e38), float32(0), float32(0)
    for k in range(tile):
        column = k * threads + thread
        values[k] = x[row, column] if column < columns else float32(-math.inf)
        slopes[k] = dy[row, column] if column < columns else float32(0)
    for k in range(tile):
        own_peak = max(own_peak, values[k])
    for distance in (16, 8, 4, 2, 1):
        own_peak = max(own_peak, cuda.shfl_xor_sync(0xFFFFFFFF, own_peak, distance))
    for k in range(tile):
        values[k] = math.exp(values[k] - own_peak)
        total += values[k]
        dot += values[k] * slopes[k]
    for distance in (16, 8, 4, 2, 1):
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, distance)
        dot += cuda.shfl_xor_sync(0xFFFFFFFF, dot, distance)

    warps = cuda.shared.array((3, 32), float32)
    if cuda.laneid == 0:
        warps[0, thread // 32], warps[1, thread // 32] = own_peak, total
        warps[2, thread // 32] = dot
    cuda.syncthreads()
    peak, total, dot = own_peak, float32(0), float32(0)
    for warp in range(threads // 32):
        peak = max(peak, warps[0, warp])
    for warp in range(threads // 32):
        fall = math.exp(warps[0, warp] - peak)
        total += warps[1, warp] * fall
        dot += warps[2, warp] * fall

    scale, mean = math.exp(own_peak - peak) / total, dot / total
    for k in range(tile):
        if k * threads + thread < columns:
            dx[row, k * threads + thread] = values[k] * scale * (slopes[k] - mean)


@lab.kernel(operation="dropout", dtype="float32")
def regenerated_mask(
    x: Matrix, y: Matrix, threads: int = 256, p: float = 0.1, seed: int = 1
) -> None:
    """Dropout stores no mask: Philox turns a place into bits. On `dy`, it is its own gradient."""
    row, columns = cuda.blockIdx.x, x.shape[1]
    start, threshold, scale = row * columns, int(p * 2.0**32 + 0.5), float32(1 / (1 - p))
    # One counter gives the words of four elements, counted from the start of the whole array.
    for group in range(start // 4 + cuda.threadIdx.x, (start + columns + 3) // 4, threads):
        a, b, c, d = uint32(group & 0xFFFFFFFF), uint32(group >> 32), uint32(0), uint32(0)
        for turn in range(10):
            low = uint32((seed + turn * 0x9E3779B9) & 0xFFFFFFFF)
            high = uint32(((seed >> 32) + turn * 0xBB67AE85) & 0xFFFFFFFF)
            left, right = uint64(a) * uint64(0xD2511F53), uint64(c) * uint64(0xCD9E8D57)
            a, b = uint32(uint32(right >> uint64(32)) ^ b ^ low), uint32(right)
            c, d = uint32(uint32(left >> uint64(32)) ^ d ^ high), uint32(left)
        column = 4 * group - start
        for word in (a, b, c, d):
            if 0 <= column < columns:
                y[row, column] = x[row, column] * scale if word >= threshold else float32(0)
            column += 1

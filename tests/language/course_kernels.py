"""The kernels of a first course, each with inputs of awkward sizes."""

import math

import torch

import explorer
from explorer import language as kl


def tiles_of_product(a, b, TILE):
    return kl.ceil_div(b.shape[1], TILE), kl.ceil_div(a.shape[0], TILE)


@explorer.kernel(
    reference=torch.mm, grid=tiles_of_product, workgroup=lambda a, b, TILE: (TILE, TILE)
)
def matmul(a, b, out, TILE=8):
    x, y = kl.thread_id(0), kl.thread_id(1)
    row, column = kl.workgroup_id(1) * TILE + y, kl.workgroup_id(0) * TILE + x
    (M, K), N = a.shape, b.shape[1]
    left, right = kl.shared((TILE, TILE)), kl.shared((TILE, TILE))
    total = 0.0
    for start in range(0, K, TILE):
        left[y, x] = a[row, start + x] if row < M and start + x < K else 0.0
        right[y, x] = b[start + y, column] if start + y < K and column < N else 0.0
        kl.barrier()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        kl.barrier()
    if row < M and column < N:
        out[row, column] = total


@explorer.kernel(reference=lambda x: x.cumsum(1), grid=lambda x: x.shape[0], workgroup=32)
def scan(x, out):
    row, thread = kl.workgroup_id(0), kl.thread_id(0)
    sums, carry = kl.shared(32), 0.0
    for start in range(0, x.shape[1], 32):
        column = start + thread
        sums[thread] = x[row, column] if column < x.shape[1] else 0.0
        for distance in (1, 2, 4, 8, 16):
            kl.barrier()
            earlier = sums[thread - distance] if thread >= distance else 0.0
            kl.barrier()
            sums[thread] += earlier
        kl.barrier()
        if column < x.shape[1]:
            out[row, column] = carry + sums[thread]
        carry += sums[31]
        kl.barrier()


def tiles_of(x):
    return kl.ceil_div(x.shape[1], 8), kl.ceil_div(x.shape[0], 8)


@explorer.kernel(reference=lambda x: x.T, grid=tiles_of, workgroup=(8, 8))
def transpose(x, out):
    i, j = kl.thread_id(1), kl.thread_id(0)
    top, left = kl.workgroup_id(1) * 8, kl.workgroup_id(0) * 8
    tile = kl.shared((8, 8), x.dtype)
    if top + i < x.shape[0] and left + j < x.shape[1]:
        tile[i, j] = x[top + i, left + j]
    kl.barrier()
    if left + i < x.shape[1] and top + j < x.shape[0]:
        out[left + i, top + j] = tile[j, i]


def across_threads(combine, value):
    thread, partial = kl.thread_id(0), kl.shared(16)
    partial[thread] = value
    for stride in (8, 4, 2, 1):
        kl.barrier()
        if thread < stride:
            partial[thread] = combine(partial[thread], partial[thread + stride])
    kl.barrier()
    return partial[0]


@explorer.kernel(reference=lambda x: x.softmax(1), grid=lambda x: x.shape[0], workgroup=16)
def softmax(x, out):
    row, columns = kl.workgroup_id(0), range(kl.thread_id(0), x.shape[1], 16)
    largest, total = -math.inf, 0.0
    for column in columns:
        largest = kl.maximum(largest, x[row, column])
    largest = across_threads(kl.maximum, largest)
    for column in columns:
        total += kl.exp(x[row, column] - largest)
    total = across_threads(lambda a, b: a + b, total)
    for column in columns:
        out[row, column] = kl.exp(x[row, column] - largest) / total


def causal_attention(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def query_blocks(q, k, v):
    return kl.ceil_div(q.shape[1], 8), q.shape[0]


@explorer.kernel(reference=causal_attention, grid=query_blocks, workgroup=8)
def flash_attention(q, k, v, out):
    head, thread, D = kl.workgroup_id(1), kl.thread_id(0), q.shape[2]
    first = kl.workgroup_id(0) * 8
    query = kl.load(q[head], (first + thread, 0), (1, D))[0] / math.sqrt(D)
    keys, values = kl.shared((8, D)), kl.shared((8, D))
    largest, total, weighted = -math.inf, 0.0, kl.zeros(D)
    for start in range(0, first + 1, 8):
        keys[thread] = kl.load(k[head], (start + thread, 0), (1, D))[0]
        values[thread] = kl.load(v[head], (start + thread, 0), (1, D))[0]
        kl.barrier()
        scores = kl.load(keys, (0, 0), (8, D)) @ query
        scores = kl.where(start + kl.arange(8) <= first + thread, scores, -math.inf)
        new_largest = kl.maximum(largest, kl.max(scores))
        weights, rescale = kl.exp(scores - new_largest), kl.exp(largest - new_largest)
        total = total * rescale + kl.sum(weights)
        weighted = weighted * rescale + weights @ kl.load(values, (0, 0), (8, D))
        largest = new_largest
        kl.barrier()
    kl.store(out[head], (first + thread, 0), (weighted / total)[None])


SHAPES = {
    matmul: [[(19, 13), (13, 21)], [(1, 1), (1, 1)], [(8, 33), (33, 7)]],
    scan: [[(3, 77)], [(1, 1)], [(2, 32)]],
    transpose: [[(19, 13)], [(1, 1)], [(8, 17)]],
    softmax: [[(5, 53)], [(1, 1)], [(2, 15)]],
    flash_attention: [[(2, 19, 5)] * 3, [(1, 1, 5)] * 3, [(3, 8, 5)] * 3],
}

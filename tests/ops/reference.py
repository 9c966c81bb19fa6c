"""The contracts, written as plainly as possible and on the CPU."""

import math

import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def bits(tensor):
    """Integers that tell the two zeros apart, and are equal for all NaNs."""
    tensor = tensor.detach().cpu()
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return tensor.view(integer).masked_fill(tensor.isnan(), -1)


def top_k(x, k):
    indices = x.cpu().double().sort(dim=-1, descending=True, stable=True).indices[..., :k]
    return bits(x).gather(-1, indices), indices


def sparse_metadata(selected, query_offsets, seq_lens, page_table, block_size, page_size, size):
    """(first query, blocks, masks, kv_len) of each group that has queries."""
    selected, offsets, table = selected.tolist(), query_offsets.tolist(), page_table.tolist()
    groups = []
    for request, seq_len in enumerate(seq_lens.tolist()):
        start, end = offsets[request : request + 2]
        for first in range(start, end, size):
            users = {}
            for query in range(first, min(first + size, end)):
                sees = seq_len - (end - query) + 1
                partial = [sees // block_size] if sees % block_size else []
                for block in selected[query] + partial:
                    if 0 <= block * block_size < min(sees, len(table[request]) * page_size):
                        users[block] = users.get(block, 0) | 1 << (query - first)
            blocks, masks, kv_len = [], [], 0
            for block in sorted(users):
                page = table[request][block * block_size // page_size]
                token = page * page_size + block * block_size % page_size
                blocks.append(token // block_size if page >= 0 else -1)
                masks.append(users[block] if page >= 0 else 0)
                kv_len += min(block_size, sees - block * block_size)
            groups.append((first, blocks, masks, kv_len))
    return groups


def route(logits, k, scoring, bias, groups, top_groups, renormalize, scale):
    """Scores are taken on the logits' device: a last bit can decide between biased experts."""
    scores = logits.float().sigmoid() if scoring == "sigmoid" else logits.float().softmax(1)
    merits = (logits.float() if bias is None else scores + bias.float()).cpu()
    size = logits.shape[1] // groups
    best = merits.unflatten(1, (groups, size)).sort(descending=True).values
    worths = best[..., : 1 if bias is None else 2].sum(2)

    def ranked(values, among):
        return sorted(
            among, key=lambda i: (0, 0, i) if math.isnan(values[i]) else (1, -values[i], i)
        )

    weights, experts = [], []
    for score, merit, worth in zip(scores.tolist(), merits.tolist(), worths.tolist(), strict=True):
        kept = ranked(worth, range(groups))[:top_groups]
        chosen = ranked(merit, [g * size + i for g in kept for i in range(size)])[:k]
        total = (sum(score[e] for e in chosen) or 1) if renormalize else 1
        weights.append([score[e] / total * scale for e in chosen])
        experts.append(chosen)
    return torch.tensor(weights), torch.tensor(experts, dtype=torch.int32)


def dispatch(experts, num_experts):
    """The token of each row, the offsets and the slots."""
    k = experts.shape[1]
    rows_of = [[] for _ in range(num_experts + 1)]
    for at, expert in enumerate(experts.flatten().tolist()):
        rows_of[expert if 0 <= expert < num_experts else num_experts].append(at)
    tokens, offsets, slots = [], [], [0] * experts.numel()
    for expert, assignments in enumerate(rows_of):
        offsets.append(len(tokens))
        for at in assignments:
            slots[at] = len(tokens) if expert < num_experts else ~len(tokens)
            tokens.append(at // k)
    return tokens, offsets, slots


def combine(y, slots, weights):
    y, slots, weights = y.cpu().double(), slots.cpu().long(), weights.cpu().double()
    inside = (slots >= 0) & (slots < len(y))
    terms = y[slots * inside] * weights[..., None]
    return torch.where(inside[..., None], terms, 0).sum(1)

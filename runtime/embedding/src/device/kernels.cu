// A table's kernels. Threads share nothing but atomics on global memory, and no result depends on
// the order in which they run.
//
// A kernel on rows gives each row 2^`spread` neighbouring threads, which take its columns in turn.

#ifndef KERNEL  // The tests define these to run the same source on the host.
#define KERNEL(name, ...) extern "C" __global__ void name(__VA_ARGS__)
__device__ inline float widen(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}
__device__ inline unsigned short narrow(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}
#endif

typedef unsigned int u32;
typedef unsigned long long u64;

// A place with this bit is no slot's. Its other bits number the misses.
constexpr u32 MISSING = 1u << 31;
// The low bits of a slot's `use`. The rest have the turn in which it was last used.
constexpr u32 DIRTY = 1, HOT = 2, TURN = 4;
constexpr u32 NOT_FINITE = 1, BAD_QUERY = 2;
constexpr u32 INFINITE = 0x7f800000;

struct alignas(16) Slot { u64 id; u32 stamp, use; };
struct Counts { u32 misses, hits, distinct, repeated, taken, faults; };
// The positions that have one id. It is kept at the position of whichever came first.
struct alignas(16) Group { u32 number, others, largest, total; };

__device__ inline u64 thread() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

#define EACH_ITEM(at, count) const u64 at = thread(); if (at >= count) return
#define EACH_ROW(row, count) const u64 row = thread() >> spread; if (row >= count) return
#define LANE ((u32)thread() & ((1u << spread) - 1))
#define COLUMNS(column, count) _Pragma("unroll 4") for (u32 column = LANE; column < count; column += 1u << spread)

__device__ inline u32 home(u64 id, u32 mask) {
    id = (id ^ id >> 32) * 0xd6e8feb86659fd93ull;
    id = (id ^ id >> 32) * 0xd6e8feb86659fd93ull;
    return (u32)(id >> 32) & mask;
}

__device__ inline u32 magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

__device__ inline float value_of(const float* record, u32 column, u32 is_half) {
    return is_half ? widen(((const unsigned short*)record)[column]) : record[column];
}

// ---- Which rows are here

// The index has slots plus 1. Nothing is taken out of it: an entry whose slot has another id is passed over.
KERNEL(enter, const u32* chosen, u32 count, const Slot* slots, u32* index, u32 mask) {
    EACH_ITEM(at, count);
    const u32 slot = chosen ? chosen[at] : (u32)at;
    u32 entry = home(slots[slot].id, mask);
    while (atomicCAS(&index[entry], 0u, slot + 1) != 0) entry = (entry + 1) & mask;
}

// With a `turn`, what it finds counts as used. Ids past `last` are outside the vocabulary.
KERNEL(locate, const u64* ids, u32 count, u64 last, Slot* slots, const u32* index, u32 mask, u32 oldest,
       u32 turn, u32* places, Counts* counts) {
    EACH_ITEM(at, count);
    const u64 id = ids[at];
    if (id > last) atomicOr(&counts->faults, BAD_QUERY);
    for (u32 entry = home(id, mask); index && index[entry] != 0; entry = (entry + 1) & mask) {
        const u32 slot = index[entry] - 1;
        const Slot seen = slots[slot];
        if (seen.id != id || seen.stamp < oldest) continue;
        if (turn && seen.use / TURN != turn) {
            const u32 before = atomicExch(&slots[slot].use, turn * TURN | HOT | (seen.use & DIRTY));
            if (before / TURN != turn) atomicAdd(&counts->hits, 1u);
        }
        places[at] = slot;
        return;
    }
    places[at] = MISSING | atomicAdd(&counts->misses, 1u);
}

// Looks at `window` slots from the `hand` on. It takes up to `wanted` that were not used in the last
// `recent` turns, and gives those that were used since it last passed one more chance.
KERNEL(choose_victims, Slot* slots, u32 capacity, u32 hand, u32 window, u32 turn, u32 recent, u32 wanted,
       u32* chosen, Counts* counts) {
    EACH_ITEM(at, window);
    const u32 slot = (u32)((hand + at) % capacity), use = slots[slot].use;
    if ((turn * TURN - use / TURN * TURN) / TURN < recent) return;
    if (use & HOT) {
        slots[slot].use = use & ~HOT;
    } else if (const u32 number = atomicAdd(&counts->taken, 1u); number < wanted) {
        chosen[number] = slot;
        slots[slot].use = turn * TURN | (use & DIRTY);
    }
}

KERNEL(choose_dirty, const Slot* slots, u32 first, u32 window, u32* chosen, Counts* counts) {
    EACH_ITEM(at, window);
    if (slots[first + at].use & DIRTY) chosen[atomicAdd(&counts->taken, 1u)] = first + (u32)at;
}

// The heads that it gives have a `use` of 1 if their rows were dirty, and of 0 if not.
KERNEL(copy_out, u32 spread, const u32* chosen, u32 count, Slot* slots, const float* __restrict__ records,
       u32 width, Slot* heads, float* __restrict__ out) {
    EACH_ROW(row, count);
    const u64 slot = chosen[row];
    COLUMNS(column, width) out[row * width + column] = records[slot * width + column];
    if (LANE == 0) {
        heads[row] = Slot{slots[slot].id, slots[slot].stamp, slots[slot].use & DIRTY};
        slots[slot].use &= ~DIRTY;
    }
}

KERNEL(copy_in, u32 spread, const u32* chosen, const u32* sources, u32 count, const Slot* heads,
       const float* __restrict__ in, u32 width, u32 turn, Slot* slots, float* __restrict__ records) {
    EACH_ROW(row, count);
    const u64 slot = chosen[row], source = sources[row];
    COLUMNS(column, width) records[slot * width + column] = in[source * width + column];
    if (LANE == 0) slots[slot] = Slot{heads[source].id, heads[source].stamp, turn * TURN};
}

// ---- One call's ids

// Lists the distinct ids or, given `places`, those that are missing. `seen` and `groups` start as zeros.
KERNEL(deduplicate, const u64* ids, u32 count, const u32* places, u32* seen, u32 mask, u32* owners,
       Group* groups, u64* distinct, u32* firsts, Counts* counts) {
    EACH_ITEM(at, count);
    if (places && places[at] < MISSING) return;
    const u64 id = ids[at];
    for (u32 entry = home(id, mask);; entry = (entry + 1) & mask) {
        u32 first = ((volatile u32*)seen)[entry];
        if (first == 0) first = atomicCAS(&seen[entry], 0u, (u32)at + 1);
        if (first == 0) {
            const u32 number = groups[at].number = atomicAdd(&counts->distinct, 1u);
            owners[at] = firsts[number] = (u32)at;
            distinct[number] = id;
            return;
        }
        if (ids[first - 1] == id) {
            Group* group = &groups[owners[at] = first - 1];
            if (atomicAdd(&group->others, 1u) == 0) group->total = atomicAdd(&counts->repeated, 1u);
            return;
        }
    }
}

// Each position's bag, and what its row counts for there. It stays in bounds whatever the offsets are.
KERNEL(share_out, const u64* offsets, u32 bags, u32 count, const float* weights, u32 is_mean, u32* sources,
       float* shares, Counts* counts) {
    const u64 at = thread();
    const auto end_of = [&](u64 bag) { return bag + 1 < bags ? offsets[bag + 1] : (u64)count; };
    bool is_bad = at < bags && (offsets[at] > end_of(at) || (at == 0 && offsets[0] != 0));
    if (at < count) {
        u32 low = 0;
        for (u32 high = bags; high - low > 1;) {
            const u32 middle = low + (high - low) / 2;
            if (offsets[middle] <= at) low = middle; else high = middle;
        }
        const float share = is_mean ? 1.0f / (float)(end_of(low) - offsets[low]) : 1.0f;
        is_bad |= weights && magnitude(weights[at]) >= INFINITE;
        sources[at] = low;
        shares[at] = weights ? share * weights[at] : share;
    }
    if (is_bad) atomicOr(&counts->faults, BAD_QUERY);
}

// A row for each position or, with `offsets`, each bag. Missing rows are among the `fetched`.
KERNEL(gather, u32 spread, u32 rows, u32 count, u32 dim, const u32* __restrict__ places,
       const float* __restrict__ records, u32 width, u32 is_half, const float* __restrict__ fetched,
       const u32* owners, const Group* groups, const u64* offsets, const float* __restrict__ shares,
       float* __restrict__ out) {
    EACH_ROW(row, rows);
    const auto record_at = [&](u64 at) {
        const u64 place = places[at];
        return place < MISSING ? records + place * width : fetched + (u64)groups[owners[at]].number * dim;
    };
    if (!offsets) {
        const float* record = record_at(row);
        const u32 is_narrow = is_half && places[row] < MISSING;
        COLUMNS(column, dim) out[row * dim + column] = value_of(record, column, is_narrow);
        return;
    }
    const u64 start = offsets[row], end = row + 1 < rows ? offsets[row + 1] : count;
    COLUMNS(column, dim) {
        float sum = 0.0f;
        for (u64 at = start; at < end; at++) {
            sum = sum + shares[at] * value_of(record_at(at), column, is_half && places[at] < MISSING);
        }
        out[row * dim + column] = sum;
    }
}

// ---- Summing each id's gradients
//
// An id that comes more than once is summed in 64-bit integers, whose order does not matter. Their
// unit is as fine as its largest term and the number of its terms allow.

#define TERMS const float* __restrict__ gradients, u32 dim, const u32* sources, const float* shares, float factor
#define TERMS_AT(at) \
    const float* terms = gradients + (sources ? (u64)sources[at] : (u64)(at)) * dim; \
    const float times = shares ? factor * shares[at] : factor

__device__ inline int shift_of(Group group) { return 62 - (32 - __clz(group.others)) - ((int)(group.largest >> 23) - 125); }

KERNEL(measure, u32 spread, u32 count, TERMS, const u32* owners, Group* groups, u64* totals) {
    EACH_ROW(at, count);
    Group* group = &groups[owners[at]];
    if (group->others == 0) return;
    TERMS_AT(at);
    u32 largest = 0;
    COLUMNS(column, dim) largest = max(largest, magnitude(times * terms[column]));
    if (largest > ((volatile Group*)group)->largest) atomicMax(&group->largest, largest);
    if (owners[at] == at) {
        COLUMNS(column, dim) totals[(u64)group->total * dim + column] = 0;
    }
}

KERNEL(accumulate, u32 spread, u32 count, TERMS, const u32* owners, const Group* groups, u64* totals) {
    EACH_ROW(at, count);
    const Group group = groups[owners[at]];
    if (group.others == 0 || group.largest >= INFINITE) return;
    TERMS_AT(at);
    COLUMNS(column, dim) {
        const long long units = __float2ll_rn(ldexpf(times * terms[column], shift_of(group)));
        atomicAdd(&totals[(u64)group.total * dim + column], (u64)units);
    }
}

KERNEL(finish_sums, u32 spread, TERMS, const u32* firsts, const Group* groups, const u64* __restrict__ totals,
       float* __restrict__ sums, Counts* counts) {
    EACH_ROW(row, counts->distinct);
    const u32 first = firsts[row];
    const Group group = groups[first];
    TERMS_AT(first);
    u32 largest = group.largest;
    COLUMNS(column, dim) {
        const float sum = group.others == 0
            ? times * terms[column]
            : ldexpf((float)(long long)totals[(u64)group.total * dim + column], -shift_of(group));
        largest = max(largest, magnitude(sum));
        sums[row * dim + column] = 0.0f + sum;  // The host's sums have no negative zero either.
    }
    if (largest >= INFINITE) atomicOr(&counts->faults, NOT_FINITE);
}

KERNEL(copy_missing, u32 spread, const u32* places, u32 count, u32 dim, const u64* ids,
       const float* __restrict__ sums, u64* missing_ids, float* __restrict__ missing_sums) {
    EACH_ROW(row, count);
    if (places[row] < MISSING) return;
    const u64 number = places[row] - MISSING;
    COLUMNS(column, dim) missing_sums[number * dim + column] = sums[row * dim + column];
    if (LANE == 0) missing_ids[number] = ids[row];
}

// ---- The optimisers. They follow `shoal_tensor::Update` operation for operation, and give its bits.

enum Rule : u32 { PLAIN, MOMENTUM, ADAGRAD, ROW_WISE, ADAM, FTRL };

#define ROWS const u32* __restrict__ places, u32 count, const float* __restrict__ sums, u32 dim, \
    float* __restrict__ records, u32 width, u32 value_words, u32 is_half

// It comes before `update`, for the one rule that needs a whole row.
KERNEL(add_row_squares, ROWS, float decay) {
    EACH_ITEM(row, count);
    if (places[row] >= MISSING) return;
    float* record = records + (u64)places[row] * width;
    float total = 0.0f;
    for (u32 lane = 0; lane < 8; lane++) {
        float sum = 0.0f;
        for (u32 column = lane; column < dim; column += 8) {
            const float g = sums[row * dim + column] + decay * value_of(record, column, is_half);
            sum += g * g;
        }
        total += sum;
    }
    record[value_words] += total / (float)dim;
}

KERNEL(update, u32 spread, ROWS, Slot* slots, u32 stamp, u32 dirty, u32 rule, float rate, float decay,
       float p0, float p1, float p2, float p3, float p4, float p5, float p6) {
    EACH_ROW(row, count);
    const u32 slot = places[row];
    if (slot >= MISSING) return;
    if (LANE == 0) {
        slots[slot].stamp = stamp;
        slots[slot].use |= dirty;
    }
    float* record = records + (u64)slot * width;
    float *first = record + value_words, *second = first + dim;
    COLUMNS(column, dim) {
        float w = value_of(record, column, is_half);
        const float raw = sums[row * dim + column], g = raw + decay * w;
        if (rule == PLAIN) {
            w = w - rate * g;
        } else if (rule == MOMENTUM) {
            const float b = first[column] = p0 * first[column] + g;
            w = w - rate * (p2 * g + p1 * b);
        } else if (rule == ADAGRAD) {
            const float a = first[column] = first[column] + g * g;
            w = w - rate * (g / (sqrtf(a) + p0));
        } else if (rule == ROW_WISE) {
            w = w - rate / (sqrtf(first[0]) + p0) * g;
        } else if (rule == ADAM) {
            const float m = p0 * first[column] + p2 * g, v = p1 * second[column] + p3 * g * g;
            first[column] = m, second[column] = v;
            w = w * p6 - rate * (m / (sqrtf(v) * p4 + p5));
        } else if (rate != 0.0f) {
            const float a = first[column], next = a + raw * raw;
            const float z = second[column] + (raw - w * (sqrtf(next) - sqrtf(a)) / rate);
            first[column] = next, second[column] = z;
            w = fabsf(z) <= p0 ? 0.0f : (copysignf(p0, z) - z) / (sqrtf(next) / rate + p1);
        }
        if (is_half) {
            ((unsigned short*)record)[column] = narrow(w < -65504.0f ? -65504.0f : w > 65504.0f ? 65504.0f : w);
        } else {
            record[column] = w;
        }
    }
}

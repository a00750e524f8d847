// The PTX operations that take more than an expression of C.
#include <math.h>
#include "thread.h"

static f32 flush_subnormal(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

static f32 from_bf16(u16 x) { return (Register){.as_u32 = (u32)x << 16}.as_f32; }

static u16 to_bf16(f32 x) {
    u32 bits = (Register){.as_f32 = x}.as_u32, odd = bits >> 16 & 1;
    return isnan(x) ? 0x7FFF : (bits + 0x7FFF + odd) >> 16;
}

static u16 to_f16(f32 x) { return (Register){.as_f16 = x}.as_u16; }

// Each nibble of `selector` picks one of the eight bytes, or with its top bit, that byte's sign.
static u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        s8 byte = ((u64)high << 32 | low) >> 8 * (selector & 7);
        result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

static u64 insert_bits(u64 field, u64 into, u32 start, u32 length) {
    u64 mask = ((1ull << length) - 1) << start;
    return (into & ~mask) | (field << start & mask);
}

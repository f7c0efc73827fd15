// 64-bit integers in two's complement, as a low and a high word. Many adapters have none of their own.

alias Long = vec2<u32>;

fn long_if(condition: bool) -> Long { return Long(u32(condition), 0u); }
fn long_of_int(value: i32) -> Long { return Long(u32(value), u32(value >> 31u)); }
fn is_nonzero(a: Long) -> bool { return (a.x | a.y) != 0u; }
fn is_negative(a: Long) -> bool { return i32(a.y) < 0; }
fn is_below(a: Long, b: Long) -> bool { return a.y < b.y || (a.y == b.y && a.x < b.x); }
fn long_less(a: Long, b: Long) -> bool { return i32(a.y) < i32(b.y) || (a.y == b.y && a.x < b.x); }
fn long_min(a: Long, b: Long) -> Long { return select(a, b, long_less(b, a)); }
fn long_max(a: Long, b: Long) -> Long { return select(a, b, long_less(a, b)); }
fn long_add(a: Long, b: Long) -> Long { return Long(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }
fn long_sub(a: Long, b: Long) -> Long { return Long(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn long_neg(a: Long) -> Long { return long_sub(Long(), a); }
fn long_abs(a: Long) -> Long { return select(a, long_neg(a), is_negative(a)); }

fn wide_mul(a: u32, b: u32) -> Long {
    let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let crossed = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
    return Long(a * b, (a >> 16u) * (b >> 16u) + (middle >> 16u) + (crossed >> 16u));
}

fn long_mul(a: Long, b: Long) -> Long { return wide_mul(a.x, b.x) + Long(0u, a.x * b.y + a.y * b.x); }

fn long_shift_left(a: Long, count: Long) -> Long {
    let n = count.x;
    if count.y != 0u || n >= 64u { return Long(); }
    if n >= 32u { return Long(0u, a.x << (n - 32u)); }
    return Long(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
}

fn long_shift_right(a: Long, count: Long) -> Long {
    let n = select(min(count.x, 63u), 63u, count.y != 0u);
    if n >= 32u { return long_of_int(i32(a.y) >> (n - 32u)); }
    return Long((a.x >> n) | ((a.y << 1u) << (31u - n)), u32(i32(a.y) >> n));
}

// Rounds towards zero.
fn long_div(a: Long, b: Long) -> Long {
    let divisor = long_abs(b);
    var quotient = long_abs(a);
    if (quotient.y | divisor.y) == 0u {
        quotient.x /= divisor.x;
    } else {
        // Long division: the dividend's bits leave at the top as the quotient's enter at the bottom.
        var rest = Long();
        for (var bit = 0u; bit < 64u; bit++) {
            rest = long_add(rest, rest) | Long(quotient.y >> 31u, 0u);
            let fits = !is_below(rest, divisor);
            rest = select(rest, long_sub(rest, divisor), fits);
            quotient = long_add(quotient, quotient) | long_if(fits);
        }
    }
    return select(quotient, long_neg(quotient), is_negative(a ^ b));
}

fn long_floor_div(a: Long, b: Long) -> Long {
    let quotient = long_div(a, b);
    return long_sub(quotient, long_if(is_negative(a ^ b) && any(long_mul(quotient, b) != a)));
}

fn float_of_long(a: Long) -> f32 {
    let size = long_abs(a);
    let value = f32(size.y) * 4294967296.0 + f32(size.x);
    return select(value, -value, is_negative(a));
}

fn long_of_float(value: f32) -> Long {
    let high = floor(abs(value) * 0x1p-32f);
    let size = Long(u32(abs(value) - high * 4294967296.0), u32(high));
    return select(size, long_neg(size), value < 0.0);
}

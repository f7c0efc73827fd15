// The functions of f32 that WGSL lacks, or leaves too loose to give the same model on every adapter.
// A compiler may assume that there is no NaN or infinity, so they are told by their bits.

// As a constant it would be refused.
var<private> infinity_bits = 0x7f800000u;

fn infinity() -> f32 { return bitcast<f32>(infinity_bits); }
fn not_a_number() -> f32 { return bitcast<f32>(infinity_bits | 0x400000u); }
fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan(x: f32) -> bool { return magnitude_bits(x) > 0x7f800000u; }
fn is_infinite(x: f32) -> bool { return magnitude_bits(x) == 0x7f800000u; }
fn are_ordered(a: f32, b: f32) -> bool { return !(is_nan(a) || is_nan(b)); }
fn maximum(a: f32, b: f32) -> f32 { return select(not_a_number(), max(a, b), are_ordered(a, b)); }
fn minimum(a: f32, b: f32) -> f32 { return select(not_a_number(), min(a, b), are_ordered(a, b)); }

fn bfloat_of_float(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(x));
}

// Rounds to even and overflows to infinity. `pack2x16float` promises neither.
fn half_of_float(x: f32) -> u32 {
    let bits = magnitude_bits(x);
    var size = min((bits - 0x38000000u + 0xfffu + ((bits >> 13u) & 1u)) >> 13u, 0x7c00u);
    if bits < 0x38800000u { size = u32(round(abs(x) * 0x1p24f)); }
    return select(size, 0x7e00u, is_nan(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn float_of_half(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let wide = select(normal, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u);
    return bitcast<f32>(wide | ((bits & 0x8000u) << 16u));
}

fn exponential(x: f32) -> f32 {
    let value = select(select(exp(clamp(x, -104.0, 88.8)), 0.0, x < -103.0), infinity(), x > 88.7228);
    return select(value, x, is_nan(x));
}

fn logarithm(x: f32) -> f32 {
    if is_nan(x) || x < 0.0 { return not_a_number(); }
    return select(select(log(x), x, is_infinite(x)), -infinity(), x == 0.0);
}

fn expm1(x: f32) -> f32 {
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x / 40320.0)));
    return select(exponential(x) - 1.0, x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail))), abs(x) < 0.5);
}

fn log1p(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let q = s * s;
    let series = 2.0 * s * (1.0 + q * (1.0 / 3.0 + q * (0.2 + q * (1.0 / 7.0 + q / 9.0))));
    return select(logarithm(1.0 + x), series, abs(x) < 0.3);
}

fn power(base: f32, exponent: f32) -> f32 {
    if exponent == 0.0 || base == 1.0 { return 1.0; }
    let size = exponential(exponent * logarithm(abs(base)));
    if base >= 0.0 { return size; }
    if exponent != floor(exponent) && !is_infinite(base) { return not_a_number(); }
    return select(size, -size, fract(exponent * 0.5) == 0.5);
}

fn sigmoid(x: f32) -> f32 {
    let small = exponential(-abs(x));
    return select(1.0, small, x < 0.0) / (1.0 + small);
}

// Some drivers' own overflows to NaN.
fn tanh_of(x: f32) -> f32 {
    let grown = expm1(2.0 * min(abs(x), 10.0));
    return select(sign(x) * grown / (grown + 2.0), x, is_nan(x));
}

// Near 0 its series, and beyond that Abramowitz and Stegun's 7.1.26.
fn erf(x: f32) -> f32 {
    let q = x * x;
    let series = 1.0 - q * (1.0 / 3.0 - q * (0.1 - q * (1.0 / 42.0 - q * (1.0 / 216.0 - q / 1320.0))));
    let t = 1.0 / (1.0 + 0.3275911 * min(abs(x), 10.0));
    let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return select(sign(x) * (1.0 - tail * exponential(-q)), 1.1283791671 * x * series, abs(x) < 0.5);
}

fn gelu(x: f32) -> f32 { return 0.5 * x * (1.0 + erf(0.7071067812 * x)); }

fn gelu_slope(x: f32) -> f32 {
    return 0.5 * (1.0 + erf(0.7071067812 * x)) + 0.3989422804 * x * exponential(-0.5 * x * x);
}

fn gelu_tanh(x: f32) -> f32 { return 0.5 * x * (1.0 + tanh_of(0.7978845608 * (x + 0.044715 * x * x * x))); }

fn gelu_tanh_slope(x: f32) -> f32 {
    let t = tanh_of(0.7978845608 * (x + 0.044715 * x * x * x));
    return 0.5 * (1.0 + t) + 0.5 * x * (1.0 - t * t) * 0.7978845608 * (1.0 + 0.134145 * x * x);
}

// A word of zeros, and then the binary digits of 1 / (2 pi).
var<private> inverse_turn = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);

// sin(size + quarters x pi / 2), for a size of 0 or more. WGSL's own is only good to 2^-11, and only up to
// pi, where rotary angles reach many thousands. Whole turns are removed in integers, after Payne and Hanek.
fn turned_sine(size: f32, quarters: u32) -> f32 {
    let bits = magnitude_bits(size);
    if bits >= 0x7f800000u { return not_a_number(); }
    var angle = size;
    var quadrant = quarters;
    if size > 0.785 {
        let first = (bits >> 23u) - 118u;
        let words = vec3(inverse_turn[first / 32u], inverse_turn[first / 32u + 1u], inverse_turn[first / 32u + 2u]);
        let digits = (words.yx << vec2(first % 32u)) | ((words.zy >> vec2(1u)) >> vec2(31u - first % 32u));
        let turn = long_mul(Long((bits & 0x7fffffu) | 0x800000u, 0u), digits);
        let nearest = (turn.y + 0x20000000u) >> 30u;
        angle = (f32(i32(turn.y - (nearest << 30u))) + f32(turn.x) * 0x1p-32f) * (6.283185307179586 * 0x1p-32);
        quadrant += nearest;
    }
    let q = angle * angle;
    let odd = angle * (1.0 - q * (1.0 / 6.0 - q * (1.0 / 120.0 - q * (1.0 / 5040.0 - q / 362880.0))));
    let even = 1.0 - q * (0.5 - q * (1.0 / 24.0 - q * (1.0 / 720.0 - q * (1.0 / 40320.0 - q / 3628800.0))));
    return select(odd, even, (quadrant & 1u) == 1u) * select(1.0, -1.0, (quadrant & 2u) == 2u);
}

fn sine(x: f32) -> f32 { return turned_sine(abs(x), select(0u, 2u, x < 0.0)); }
fn cosine(x: f32) -> f32 { return turned_sine(abs(x), 1u); }

fn floor_divided(a: f32, b: f32) -> f32 {
    // A GPU's division may be off by two units in the last place, and so on the wrong side of a whole number.
    let nearest = round(a / b);
    let rest = (a - nearest * b) * sign(b);
    return nearest - f32(rest < 0.0);
}

// `key_of_x(i)`: an integer that sorts as torch sorts the element, with NaN last and both zeros equal.
# macro key_of(name, integers)
fn key_of_{{ name }}(i: u32) -> Long {
#   if integers
    return load_{{ name }}_long(i);
#   else
    let value = load_{{ name }}(i);
    let size = i32(magnitude_bits(value));
    return long_of_int(select(select(size, -size, bitcast<i32>(value) < 0), 0x7fffffff, is_nan(value)));
#   endif
}
# endmacro

// `weight(row, column)` of a matrix of codes. Each group of `args.group` neighbours has a scale.
fn weight(row: u32, column: u32) -> f32 {
    let at = row * args.inputs + column;
# if packing == "levels"
    // bitsandbytes' NF4 and FP4: the first of two codes has a byte's high half.
    let level = load_levels((load_codes_word(at / 2u) >> (4u - 4u * (at % 2u))) & 15u);
# elif packing == "int8"
    let level = load_codes(at);
# else
#   if packing == "groups8"
    let code = load_codes_word(row * args.row_bytes + column);
#   else
    let code = (load_codes_word(row * args.row_bytes + column / 2u) >> (4u * (column % 2u))) & 15u;
#   endif
    let level = f32(code) - load_zeros(at / args.group);
# endif
    return level * load_scales(at / args.group);
}

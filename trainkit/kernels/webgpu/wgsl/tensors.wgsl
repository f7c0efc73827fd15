// Memory is 32-bit words, whatever the dtype. A storage that exceeds one binding has several pages.

# macro on_page(slot, number, statement)
#   if slot.pages == 1
    {{ statement.replace("WORD", "memory%d_0[i]" % number) }}
#   else
    switch i / {{ page_words }}u {
#     for page in range(slot.pages)
        {{ "default" if loop.last else "case %du" % page }}: {
            {{ statement.replace("WORD", "memory%d_%d[i %% %du]" % (number, page, page_words)) }}
        }
#     endfor
    }
#   endif
# endmacro

# for slot in slots
#   set number = loop.index0
#   for page in range(slot.pages)
@group(0) @binding({{ slot.first + page }})
var<storage, {{ "read_write" if slot.is_written else "read" }}>
    memory{{ number }}_{{ page }}: array<{{ "atomic<u32>" if slot.is_atomic else "u32" }}>;
#   endfor
fn word{{ number }}(i: u32) -> u32 {
{{ on_page(slot, number, "return atomicLoad(&WORD);" if slot.is_atomic else "return WORD;") }}
}
#   if slot.is_atomic
fn put{{ number }}(i: u32, mask: u32, bits: u32) {
{{ on_page(slot, number, "atomicAnd(&WORD, ~mask); atomicOr(&WORD, bits & mask);") }}
}
#   elif slot.is_written
fn put{{ number }}(i: u32, mask: u32, bits: u32) {
{{ on_page(slot, number, "WORD = bits;") }}
}
#   endif
# endfor

# for x in tensors
#   set bits, in_word = 8 * x.size, 4 // x.size
// Its low word, with the sign of a narrow integer extended.
fn load_{{ x.name }}_word(i: u32) -> u32 {
    let at = args.{{ x.name }}_start + i;
#   if x.size >= 4
    return word{{ x.slot }}(at * {{ x.size // 4 }}u);
#   else
    let top = word{{ x.slot }}(at / {{ in_word }}u) << ({{ 32 - bits }}u - at % {{ in_word }}u * {{ bits }}u);
    return u32({{ "i32(top)" if x.type in ("int8", "int16") else "top" }} >> {{ 32 - bits }}u);
#   endif
}

fn load_{{ x.name }}_long(i: u32) -> Long {
#   if x.is_float
    return long_of_float(load_{{ x.name }}(i));
#   elif x.size == 8
    return Long(load_{{ x.name }}_word(i), word{{ x.slot }}(2u * (args.{{ x.name }}_start + i) + 1u));
#   else
    return long_of_int(i32(load_{{ x.name }}_word(i)));
#   endif
}

fn load_{{ x.name }}(i: u32) -> f32 {
#   if x.type == "float16"
    return float_of_half(load_{{ x.name }}_word(i));
#   elif x.is_float
    return bitcast<f32>(load_{{ x.name }}_word(i) << {{ 32 - bits }}u);
#   elif x.size == 8
    return float_of_long(load_{{ x.name }}_long(i));
#   else
    return f32(i32(load_{{ x.name }}_word(i)));
#   endif
}

#   if x.is_written
fn store_{{ x.name }}_bits(i: u32, bits: Long) {
    let at = args.{{ x.name }}_start + i;
#     if x.size == 8
    put{{ x.slot }}(2u * at, ~0u, bits.x);
    put{{ x.slot }}(2u * at + 1u, ~0u, bits.y);
#     else
    let shift = at % {{ in_word }}u * {{ bits }}u;
    put{{ x.slot }}(at / {{ in_word }}u, {{ 2 ** bits - 1 }}u << shift, bits.x << shift);
#     endif
}

fn store_{{ x.name }}_long(i: u32, value: Long) {
#     if x.is_float
    store_{{ x.name }}(i, float_of_long(value));
#     else
    store_{{ x.name }}_bits(i, {{ "long_if(is_nonzero(value))" if x.type == "bool" else "value" }});
#     endif
}

fn store_{{ x.name }}(i: u32, value: f32) {
#     if x.is_float
#       set encode = {"float32": "bitcast<u32>", "float16": "half_of_float", "bfloat16": "bfloat_of_float"}
    store_{{ x.name }}_bits(i, Long({{ encode[x.type] }}(value), 0u));
#     elif x.type == "bool"
    store_{{ x.name }}_bits(i, long_if(magnitude_bits(value) != 0u));
#     else
    store_{{ x.name }}_bits(i, long_of_float(value));
#     endif
}
#   endif
# endfor

// Moves each of the values from or to its place in a table, or stores where that place is.
# from "walk.wgsl" import walk

fn run(thread: u32) {
# for name in ("values", "table") + indices
    var {{ name }}_at = 0u;
# endfor
{{ walk("shape", rank, ("values", "table") + indices, "thread") }}
# for name in indices
    {
        let size = Long(args.sizes{{ loop.index0 }}, 0u);
        var index = load_{{ name }}_long({{ name }}_at);
#   if wraps
        if is_negative(index) { index = long_add(index, size); }
#   endif
        if !is_below(index, size) {
            atomicStore(&fault, 1u);
            index = Long();
        }
        table_at += index.x * args.strides{{ loop.index0 }};
    }
# endfor
# set kind = "_long" if integers else ""
# if action == "gather"
    store_values{{ kind }}(values_at, load_table{{ kind }}(table_at));
# elif action == "scatter"
    store_table{{ kind }}(table_at, load_values{{ kind }}(values_at));
# else
    store_values_long(values_at, Long(table_at, 0u));
# endif
}

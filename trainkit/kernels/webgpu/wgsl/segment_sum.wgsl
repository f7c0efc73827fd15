// Adds rows of values to a table, at their offsets. Atomic sums would have no fixed order, so the offsets
// come sorted, with the `order` of their rows, and the first of each run of equal ones adds them all.
# from "walk.wgsl" import walk
# set kind = "_long" if integers else ""

fn run(thread: u32) {
    let first = thread / args.width;
    let offset = load_offsets_word(first);
    if first > 0u && load_offsets_word(first - 1u) == offset { return; }
    var table_at = offset;
    var values_at = 0u;
{{ walk("columns", rank, ("table", "values"), "thread % args.width") }}
    var total = load_table{{ kind }}(table_at);
    for (var row = first; row < args.rows && load_offsets_word(row) == offset; row++) {
        let next = load_values{{ kind }}(values_at + load_order_word(row) * args.row_stride);
        total = {{ "long_add(total, next)" if integers else "total + next" }};
    }
    store_table{{ kind }}(table_at, total);
}

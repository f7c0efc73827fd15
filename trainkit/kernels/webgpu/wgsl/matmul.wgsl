// out = alpha x left @ right + beta x addend. A workgroup of 8 x 8 threads computes one tile of it, and each
// thread keeps `rows` x `columns` sums. The operands pass through workgroup memory, 16 products deep at a time.
// The strides are of the batch, the rows and the columns. Each of `args.parts` sums a share of the depth.
# set DEPTH = 16
# if packing
#   include "packed.wgsl"
# endif

# for name, count in (("left", rows), ("right", columns))
#   set lanes = [count, 4] | min
// The padding keeps threads that write along the depth out of one memory bank.
var<workgroup> {{ name }}_tile: array<array<{{ "vec4<f32>" if lanes == 4 else "f32" }}, {{ 8 * count // lanes + 1 }}>, {{ DEPTH }}>;
# endfor

fn left_value(batch: u32, row: u32, depth: u32, end: u32) -> f32 {
    if row >= args.height || depth >= end { return 0.0; }
    return load_left(batch * args.left0 + row * args.left1 + depth * args.left2);
}

fn right_value(batch: u32, column: u32, depth: u32, end: u32) -> f32 {
    if column >= args.width || depth >= end { return 0.0; }
# if packing
    return {{ "weight(column, depth)" if right_along_depth else "weight(depth, column)" }};
# else
    return load_right(batch * args.right0 + depth * args.right1 + column * args.right2);
# endif
}

// Neighbouring threads read neighbouring memory, whichever way the operand lies.
# macro fill(name, count, first, along_depth)
#   set lanes = [count, 4] | min
#   set slots = 8 * count // lanes
        for (var item = local; item < {{ slots * DEPTH }}u; item += {{ WORKGROUP }}u) {
            let deep = item {{ "%% %du" % DEPTH if along_depth else "/ %du" % slots }};
            let slot = item {{ "/ %du" % DEPTH if along_depth else "%% %du" % slots }};
            {{ name }}_tile[deep][slot] = {{ "vec4" if lanes == 4 else "f32" }}(
#   for lane in range(lanes)
                {{ name }}_value(batch, {{ first }} + {{ lanes }}u * slot + {{ lane }}u, depth + deep, end),
#   endfor
            );
        }
# endmacro

// A thread's values of one operand, as `name0`, `name1`... They come in fours, 32 apart.
# macro read(name, count, thread)
#   if count == 1
            let {{ name }}0 = {{ name }}_tile[deep][{{ thread }}];
#   endif
#   for four in range(count // 4)
            let {{ name }}_four{{ four }} = {{ name }}_tile[deep][{{ thread }} + {{ 8 * four }}u];
#     for lane in range(4)
            let {{ name }}{{ 4 * four + lane }} = {{ name }}_four{{ four }}[{{ lane }}];
#     endfor
#   endfor
# endmacro

# macro place(count, thread, number)
{{- thread if count == 1 else "4u * %s + %s / 4u * 32u + %s %% 4u" % (thread, number, number) -}}
# endmacro

fn finish(plane: u32, row: u32, column: u32, total: f32) {
    if row >= args.height || column >= args.width { return; }
    var value = args.alpha * total;
# if has_addend
    value += args.beta * load_addend(plane * args.addend0 + row * args.addend1 + column * args.addend2);
# endif
    store_out(plane * args.out0 + row * args.out1 + column * args.out2, value);
}

fn run(group: u32, local: u32) {
    let first_column = group % args.across * {{ 8 * columns }}u;
    let first_row = group / args.across % args.down * {{ 8 * rows }}u;
    let plane = group / args.across / args.down;
    let batch = plane / args.parts;
    let start = plane % args.parts * args.part_depth;
    let end = min(args.depth, start + args.part_depth);
    let x = local % 8u;
    let y = local / 8u;
    var sums: array<f32, {{ rows * columns }}>;
    for (var depth = start; depth < end; depth += {{ DEPTH }}u) {
{{ fill("left", rows, "first_row", left_along_depth) }}
{{ fill("right", columns, "first_column", right_along_depth) }}
        workgroupBarrier();
        for (var deep = 0u; deep < {{ DEPTH }}u; deep++) {
{{ read("left", rows, "y") }}
{{ read("right", columns, "x") }}
# for row in range(rows)
#   for column in range(columns)
            sums[{{ row * columns + column }}] += left{{ row }} * right{{ column }};
#   endfor
# endfor
        }
        workgroupBarrier();
    }
    // A loop compiles far faster than so many stores. It indexes a copy, so that the sums stay in registers.
    var totals = sums;
    for (var each = 0u; each < {{ rows * columns }}u; each++) {
        let row = each / {{ columns }}u;
        let column = each % {{ columns }}u;
        finish(plane, first_row + {{ place(rows, "y", "row") }}, first_column + {{ place(columns, "x", "column") }}, totals[each]);
    }
}

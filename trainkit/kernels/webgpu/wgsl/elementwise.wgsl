// An expression of broadcast tensors and scalars: each thread stores one value, or one lane's reduction.
# from "walk.wgsl" import walk
# set kind = "_long" if integers else ""

# macro loads()
#   for name in inputs
    let {{ name }} = load_{{ name }}{{ kind }}({{ name }}_at);
#   endfor
# endmacro

fn run(thread: u32) {
# for name in scalars
    let {{ name }} = {{ "Long(args.%s0, args.%s1)" % (name, name) if integers else "args." ~ name }};
# endfor
# for name in ("out",) + inputs
    var {{ name }}_at = 0u;
# endfor
# if not reduction
{{ walk("kept", kept_rank, ("out",) + inputs, "thread") }}
{{ loads() }}
    store_out{{ kind }}(out_at, {{ expression }});
# else
    let outputs = args.threads / args.lanes;
    let lane = {{ "thread % args.lanes" if lanes_first else "thread / outputs" }};
{{ walk("kept", kept_rank, ("out",) + inputs, "thread / args.lanes" if lanes_first else "thread % outputs") }}
#   if integers
    var total = {{ {"sum": "Long()", "max": "Long(0u, 1u << 31u)", "min": "~Long(0u, 1u << 31u)"}[reduction] }};
#     set combined = {"sum": "long_add", "max": "long_max", "min": "long_min"}[reduction] ~ "(total, next)"
#   else
    var total = {{ {"sum": "0.0", "max": "-infinity()", "min": "infinity()"}[reduction] }};
#     set combined = "total + next" if reduction == "sum" else reduction ~ "imum(total, next)"
#   endif
    for (var element = lane; element < args.length; element += args.lanes) {
#   for name in inputs
        var {{ name }}_at = {{ name }}_at;
#   endfor
{{ walk("reduced", reduced_rank, inputs, "element") }}
{{ loads() }}
        let next = {{ expression }};
        total = {{ combined }};
    }
    store_out{{ kind }}(out_at + lane, {{ finish }});
# endif
}

// Attention over sequences that lie end to end. No score is stored: a thread keeps one head of one token in
// registers, and walks over the tokens that it meets. The backward passes compute the weights again.
//
// A row of `queries` is the range of keys that the query sees, the 64-bit position in the dropout mask that
// key 0 would have for its head 0, and the distance between heads there. A row of `keys` is a range of queries.
# include "hash.wgsl"

# macro hold(name, at)
#   for channel in range(width)
    let {{ name }}{{ channel }} = load_{{ name }}({{ at }} + {{ channel }}u);
#   endfor
# endmacro

# macro product(first, second)
(0.0{% for channel in range(width) %} + {{ first }}{{ channel }} * {{ second }}{{ channel }}{% endfor %})
# endmacro

# macro add(name, factor, decay="")
#   for channel in range(width)
        sum{{ channel }} = sum{{ channel }}{{ decay }} + {{ factor }} * {{ name }}{{ channel }};
#   endfor
# endmacro

fn score_of(raw: f32) -> f32 {
    return {{ "args.cap * tanh_of(raw * args.scale / args.cap)" if is_capped else "raw * args.scale" }};
}

// The score's derivative with respect to the product.
fn slope_of(score: f32) -> f32 {
    return args.scale{{ " * (1.0 - score * score / (args.cap * args.cap))" if is_capped else "" }};
}

fn dropout_factor(i: u32, head: u32, j: u32) -> f32 {
# if drops
    let origin = Long(load_queries_word(5u * i + 2u), load_queries_word(5u * i + 3u));
    let position = long_add(long_add(origin, wide_mul(head, load_queries_word(5u * i + 4u))), Long(j, 0u));
    return select(0.0, args.kept_scale, is_kept(position));
# else
    return 1.0;
# endif
}

# set query_at = "i * args.query0 + head * args.query1"
# set key_at = "j * args.key0 + head / args.sharing * args.key1"
# set value_at = "j * args.value0 + head / args.sharing * args.value1"
# set gradient_at = "(i * args.heads + head) * %du" % width

fn run(thread: u32) {
    let token = thread % args.tokens;
    let head = thread / args.tokens;
# for channel in range(width)
    var sum{{ channel }} = 0.0;
# endfor
    var factor = 1.0;
# if result in ("output", "query")
    let i = token;
{{ hold("query", query_at) }}
#   if result == "output"
    var highest = -3e38;
    var total = 0.0;
#   else
{{ hold("gradient", gradient_at) }}
#   endif
    let stop = load_queries_word(5u * i + 1u);
    for (var j = load_queries_word(5u * i); j < stop; j++) {
{{ hold("key", key_at) }}
{{ hold("value", value_at) }}
# else
    let j = token;
{{ hold("key", key_at) }}
#   if result == "key"
{{ hold("value", value_at) }}
#   endif
    // From the last query down, so that under a causal mask neighbouring threads read the same one.
    let first = load_keys_word(2u * j);
    for (var stop = load_keys_word(2u * j + 1u); stop > first; stop--) {
        let i = stop - 1u;
{{ hold("query", query_at) }}
{{ hold("gradient", gradient_at) }}
# endif
        let score = score_of({{ product("query", "key") }});
        let kept = dropout_factor(i, head, j);
# if result == "output"
        // The online softmax: sums are held relative to the highest score so far.
        let decay = exponential(min(highest - score, 0.0));
        highest = max(highest, score);
        let weight = exponential(score - highest);
        total = total * decay + weight;
{{ add("value", "(weight * kept)", " * decay") }}
# else
        let weight = exponential(score - load_log_totals(i * args.heads + head));
#   if result == "value"
{{ add("gradient", "(weight * kept)") }}
#   else
        let for_weight = kept * {{ product("gradient", "value") }};
        let for_product = weight * (for_weight - load_means(i * args.heads + head)) * slope_of(score);
{{ add("key" if result == "query" else "query", "for_product") }}
#   endif
# endif
    }
# if result == "output"
    store_log_totals(i * args.heads + head, highest + logarithm(total));
    factor = select(1.0 / total, 0.0, total == 0.0);
# endif
# for channel in range(width)
    store_out((token * args.heads + head) * {{ width }}u + {{ channel }}u, sum{{ channel }} * factor);
# endfor
}

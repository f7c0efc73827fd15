// For each value, how many of its row's sorted ones are less, or with `right` no greater.
# from "order.wgsl" import key_of
{{ key_of("values", integers) }}
{{ key_of("sorted", integers) }}

fn run(thread: u32) {
    let own = key_of_values(thread);
    let start = thread / args.count * args.length;
    var low = 0u;
    var high = args.length;
    while low < high {
        let middle = (low + high) / 2u;
        let other = key_of_sorted(start + middle);
        if {{ "!long_less(own, other)" if right else "long_less(other, own)" }} {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    store_out_long(thread, Long(low, 0u));
}

// Each thread replaces `length` neighbouring values by their running sums.
# set kind = "_long" if integers else ""

fn run(thread: u32) {
    var total = {{ "Long()" if integers else "0.0" }};
    for (var at = thread * args.length; at < (thread + 1u) * args.length; at++) {
        total = {{ "long_add(total, load_values_long(at))" if integers else "total + load_values(at)" }};
        store_values{{ kind }}(at, total);
    }
}

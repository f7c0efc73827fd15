// One pass of a stable merge sort of each row's indices. A run stands for `span` values, and holds the first
// `kept` of them in order. Each index finds its place by a binary search of the neighbouring run.
# from "order.wgsl" import key_of
{{ key_of("values", integers) }}

fn key(row: u32, index: u32) -> Long {
    return {{ "~" if descending else "" }}key_of_values(row * args.length + index);
}

fn size_of(number: u32) -> u32 {
    return min(args.kept, args.length - min(args.length, number * args.span));
}

fn run(thread: u32) {
    let place = thread % args.kept;
    let number = thread / args.kept % args.runs;
    let row = thread / args.kept / args.runs;
    if place >= size_of(number) { return; }
    let index = load_source_word(thread);
    let own = key(row, index);
    let neighbour = (row * args.runs + (number ^ 1u)) * args.kept;
    var low = 0u;
    var high = size_of(number ^ 1u);
    while low < high {
        let middle = (low + high) / 2u;
        let other = key(row, load_source_word(neighbour + middle));
        // Of equal values, the left run's come first.
        if long_less(other, own) || (all(other == own) && number % 2u == 1u) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    if place + low < args.merged_kept {
        let merged = row * ((args.runs + 1u) / 2u) + number / 2u;
        store_merged_long(merged * args.merged_kept + place + low, Long(index, 0u));
    }
}

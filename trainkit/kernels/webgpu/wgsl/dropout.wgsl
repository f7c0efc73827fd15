// Each thread writes four bytes of a mask, each 0 or 1, so that no two threads wait for one word.
# include "hash.wgsl"

fn run(thread: u32) {
    for (var at = 4u * thread; at < min(args.count, 4u * thread + 4u); at++) {
        store_keep_bits(at, long_if(is_kept(long_add(Long(args.start0, args.start1), Long(at, 0u)))));
    }
}

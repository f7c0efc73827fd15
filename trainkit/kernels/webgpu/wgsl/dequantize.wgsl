# include "packed.wgsl"

fn run(thread: u32) {
    store_out(thread, weight(thread / args.inputs, thread % args.inputs));
}

// One update of Adam or AdamW, for tensors that lie alike in memory. `count` already includes it.

fn run(i: u32) {
    let weight = load_weights(i);
    let gradient = load_gradients(i) + args.l2 * weight;
    let mean = load_means(i) + args.mean_rate * (gradient - load_means(i));
    let square = args.square_decay * load_squares(i) + args.square_rate * gradient * gradient;
    // 1 - beta^count, which a subtraction would leave with few digits.
    let mean_share = -expm1(load_count(0u) * args.log_beta1);
    let square_share = -expm1(load_count(0u) * args.log_beta2);
    let change = args.rate / mean_share * mean / (sqrt(square) / sqrt(square_share) + args.eps);
    store_weights(i, weight * args.kept - change);
    store_means(i, mean);
    store_squares(i, square);
}

// The 16 random bits of a position, as `kernels/hashed_mask.py` defines them.

fn mixed(given: u32) -> u32 {
    var word = (given ^ (given >> 16u)) * {{ MIX_FACTORS[0] }}u;
    word = (word ^ (word >> 15u)) * {{ MIX_FACTORS[1] }}u;
    return word ^ (word >> 16u);
}

fn is_kept(position: Long) -> bool {
    let block = position.x / {{ 2 * BLOCK_WORDS }}u + position.y * {{ 2 ** 31 // BLOCK_WORDS }}u;
    let key = mixed(mixed(block ^ args.seed0) ^ args.seed1);
    let word = mixed(mixed(position.x / 2u % {{ BLOCK_WORDS }}u) ^ key);
    return ((word >> (position.x % 2u * 16u)) & 0xffffu) >= args.dropped_levels;
}

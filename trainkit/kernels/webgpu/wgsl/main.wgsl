// Every shader: the arguments, the bindings, each tensor's loads and stores, and the entry point.
// Lines that start with a hash, and double braces, are Jinja's.

struct Arguments {
# for name, code in members
    {{ name }}: {{ "f32" if code == "f" else "u32" }},
# endfor
}
@group(0) @binding(0) var<uniform> args: Arguments;
# if fault_binding
@group(0) @binding({{ fault_binding }}) var<storage, read_write> fault: atomic<u32>;
# endif

# include "long.wgsl"
# include "float.wgsl"
# include "tensors.wgsl"
# include shader

@compute @workgroup_size({{ WORKGROUP }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let number = group.y * args.grid_columns + group.x;
# if cooperates is defined
    // Barriers need all of a workgroup's threads, or none.
    if number < args.threads / {{ WORKGROUP }}u { run(number, local); }
# else
    let thread = number * {{ WORKGROUP }}u + local;
    if thread < args.threads { run(thread); }
# endif
}

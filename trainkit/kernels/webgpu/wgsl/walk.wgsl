// Adds to each tensor's `_at` the offset of element `flat`, among the dimensions that `generator.walk` lists.
# macro walk(label, rank, names, flat)
    {
        var rest = {{ flat }};
#   for dimension in range(rank)
#     if loop.last
        let place{{ dimension }} = rest;
#     else
        let place{{ dimension }} = rest % args.{{ label }}{{ dimension }};
        rest /= args.{{ label }}{{ dimension }};
#     endif
#     for name in names
        {{ name }}_at += place{{ dimension }} * args.{{ label }}_{{ name }}{{ dimension }};
#     endfor
#   endfor
    }
# endmacro

// A recurrent kernel's workgroup takes span GROUP.y of the step.
struct Span {
    uint first, end;  // tokens
    bool fresh;       // it starts a sequence, so what the memory holds is void
    Floats memory;
};

Span my_span() {
    uint first = p.tokens.at[GROUP.y].span_start, end = p.token_count;
    if (GROUP.y + 1 < p.spans) end = p.tokens.at[GROUP.y + 1].span_start;
    return Span(first, end, p.tokens.at[first].position == 0, Floats(p.memories.at[first]));
}

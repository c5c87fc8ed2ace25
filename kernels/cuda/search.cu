extern "C" { extern const char cuda_search_ops[256] = {}; bool search_warm_up(void *, void *) { return true; } }

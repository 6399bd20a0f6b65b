shared vec2 subgroup_results[MOST_SUBGROUPS];

// The sum of x and the maximum of y over the workgroup. Two calls need a barrier between them.
vec2 sum_and_max(vec2 mine) {
    mine = vec2(subgroupAdd(mine.x), subgroupMax(mine.y));
    if (subgroupElect()) subgroup_results[gl_SubgroupID] = mine;
    barrier();
    vec2 result = subgroup_results[0];
    for (uint s = 1; s < gl_NumSubgroups; s++) {
        result = vec2(result.x + subgroup_results[s].x, max(result.y, subgroup_results[s].y));
    }
    return result;
}

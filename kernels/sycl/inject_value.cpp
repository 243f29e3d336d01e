// Adds a value to each stream of the residual, gated by the stream's query . key. A work-group takes
// one stream of one row.
KERNEL(float* streams, const float* queries, const float* keys, const float* value, const float* key_norm,
       const float* out_norm, float* out, int count, int width, int stride, float epsilon) {
  const int64_t row = group_id() / count, own = int64_t(group_id()) * width;
  const int first = group_id() % count * width;
  keys += row * stride + first, value += row * stride;
  Floats dots = 0.f, key_squares = 0.f, value_squares = 0.f;
  for (int at = subgroup_id() * kLanes; at < width; at += kSubgroups * kLanes) {
    const Floats key = load(keys + at), added = load(value + at);
    dots += key * load(key_norm + first + at) * load(queries + own + at);
    key_squares += key * key, value_squares += added * added;
  }
  const float dot = group_sum(dots), agreement = dot * inverse_root(group_sum(key_squares) + epsilon * width);
  const float size = __builtin_elementwise_sqrt(greater(1e-6f, greater(agreement, -agreement)));
  const float gate = sigmoid(agreement < 0.f ? -size : agreement == 0.f ? 0.f : size);
  const float factor = inverse_root(gate * gate * group_sum(value_squares) / width + epsilon);
  for (int at = subgroup_id() * kLanes; at < width; at += kSubgroups * kLanes) {
    const Floats added = load(value + at) * gate;
    store(streams + own + at, load(streams + own + at) + added);
    store(out + own + at, added * factor * load(out_norm + first + at));
  }
}

// Random numbers as CUDA keeps them: a seed, and an offset that each kernel moves on.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace testdev {

const at::Generator& default_generator();
at::Generator new_generator();

/// A generator for one CPU kernel, from the state of `generator` or else the default one, which it moves on.
at::Generator draw_from(const std::optional<at::Generator>& generator);

}  // namespace testdev

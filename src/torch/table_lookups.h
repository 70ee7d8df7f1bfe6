// Running `index_select`, and so `embedding`, on one slab of a large table's rows at a time.
//
// A row that is read from a paged table maps a whole huge page, so a few hundred rows can make all of it resident.
#pragma once

namespace slimgrad::detail {

/// It holds on the CPU, for every thread, while any lives.
class LookupsInParts {
 public:
  LookupsInParts();
  ~LookupsInParts();
  LookupsInParts(const LookupsInParts&) = delete;
  LookupsInParts& operator=(const LookupsInParts&) = delete;
};

}  // namespace slimgrad::detail

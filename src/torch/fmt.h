// The fmt library. PyTorch ships its headers but doesn't export its functions, so it is used header-only.
#pragma once

#ifndef FMT_HEADER_ONLY
#define FMT_HEADER_ONLY
#endif
#include <fmt/format.h>

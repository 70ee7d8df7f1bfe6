// The whole library.
#pragma once
#include <slimgrad/functional.h>

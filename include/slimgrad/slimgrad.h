// The whole library.
#pragma once

#include <slimgrad/bytes.h>
#include <slimgrad/checkpoint.h>
#include <slimgrad/checkpointed_layer.h>
#include <slimgrad/device.h>
#include <slimgrad/functional.h>
#include <slimgrad/layers.h>
#include <slimgrad/modules.h>
#include <slimgrad/paged.h>
#include <slimgrad/pipes.h>
#include <slimgrad/precision.h>
#include <slimgrad/profile.h>
#include <slimgrad/scope.h>
#include <slimgrad/skip_init.h>
#include <slimgrad/steps.h>

// The whole library.
#pragma once

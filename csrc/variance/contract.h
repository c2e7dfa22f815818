// The total variance of each box over T passes: the trace of its covariance, dividing by T.
#pragma once

#include "uncertainty/contract.h"

namespace dal3d {

struct Variance {
  Outputs boxes;        // classes are a box's parameters, at most 64, and cells are boxes
  uint64_t angle_mask;  // bit d is set if parameter d is an angle in radians
  CellScores out;       // labels are 0 or -1; a non-finite parameter gives NaN
};

}  // namespace dal3d

#pragma once

#include <memory>
#include <span>
#include <vector>

#include "codec/profile/predictor.h"

namespace kvtrie {

// A panel is consecutive places of one plane that are fitted together. Their inputs are the earlier
// places of the panel, and at most `reach` places before it.
struct Panel {
  size_t first = 0;  // among all the places of a section
  size_t width = 0;
  size_t reach = 0;
};

// A predictor for **bytes** has weights that fit in one, and features that nearly always do. CPUs
// with a dot product run it about twice as fast.
enum class WeightSize : uint8_t { kWords, kBytes };

// Fits predictors by least squares over natural rows. It needs a BLAS, so it lives in a module that
// only `train` loads: other commands then start faster, and llama.cpp keeps the BLAS that it was
// built with.
class Regression {
 public:
  virtual ~Regression() = default;

  // Adds whole rows to the statistics, and overwrites them.
  virtual void add(std::span<float> rows) = 0;

  // Appends the panel's part to one plane for each price. A price is the bits a value that one more
  // multiply-add a value has to save.
  virtual void fit(size_t panel, std::span<const double> prices, WeightSize weight_size,
                   std::span<PlanePredictor> planes) const = 0;
  // Returns the bits a value, apart from a constant, that the panel would take, plus the price of
  // its multiply-adds.
  virtual double bits(size_t panel, double price, WeightSize weight_size) const = 0;
};

// The panels cover the section, in order, and a panel's reach is no less than any later one needs
// of it.
using MakeRegression = Regression*(std::span<const Panel> panels, size_t threads);

}  // namespace kvtrie

extern "C" kvtrie::MakeRegression kvtrie_make_regression;

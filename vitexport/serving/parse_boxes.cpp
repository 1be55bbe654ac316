// Reads a detector's outputs for DeepStream's nvinfer, as `vitexport predict` does. Build it with make.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "nvdsinfer_custom_impl.h"

namespace {

enum class Scores { softmax, sigmoid, given };

constexpr bool kRanked = $ranked;  // The model gives labels, boxes and scores, and no logits.
constexpr unsigned kQueries = $queries;
constexpr unsigned kLogits = $logits;
constexpr unsigned kClasses = $classes;  // One fewer where the last logit stands for no object.
constexpr Scores kScores = Scores::$scores;
constexpr bool kCentred = $centred;  // Otherwise a box is its two corners.
constexpr bool kInPixels = $in_pixels;
constexpr bool kBestClassOnly = $best_class_only;

// Older DeepStream headers have no name for this type.
constexpr int kInt64 = 4;

template <class T = float>
T* find(const std::vector<NvDsInferLayerInfo>& layers, const char* name, unsigned size, int type = FLOAT) {
  for (const auto& layer : layers) {
    if (std::strcmp(layer.layerName, name) == 0 && layer.dataType == type && layer.inferDims.numElements == size) {
      return static_cast<T*>(layer.buffer);
    }
  }
  return nullptr;
}

void to_scores(const float* logits, std::vector<float>& scores) {
  const float most = *std::max_element(logits, logits + kLogits);
  float total = 0;
  for (unsigned index = 0; index < kLogits; ++index) {
    if (kScores == Scores::softmax) total += scores[index] = std::exp(logits[index] - most);
    if (kScores == Scores::sigmoid) scores[index] = 1 / (1 + std::exp(-logits[index]));
    if (kScores == Scores::given) scores[index] = logits[index];
  }
  if (kScores == Scores::softmax) {
    for (float& score : scores) score /= total;
  }
}

// In the pixels of the model's input, and within it. nvinfer takes it from there to the frame's.
NvDsInferObjectDetectionInfo to_object(const float* box, const NvDsInferNetworkInfo& network) {
  float corners[4];
  for (int at = 0; at < 4; ++at) {
    const float side = at % 2 ? network.height : network.width;
    const float place = kCentred ? box[at % 2] + (at < 2 ? -0.5f : 0.5f) * box[2 + at % 2] : box[at];
    corners[at] = std::clamp(kInPixels ? place : place * side, 0.0f, side);
  }
  NvDsInferObjectDetectionInfo object{};
  object.left = corners[0];
  object.top = corners[1];
  object.width = corners[2] - corners[0];
  object.height = corners[3] - corners[1];
  return object;
}

}  // namespace

extern "C" bool vitexport_parse_boxes(const std::vector<NvDsInferLayerInfo>& layers,
                                      const NvDsInferNetworkInfo& network,
                                      const NvDsInferParseDetectionParams& settings,
                                      std::vector<NvDsInferObjectDetectionInfo>& objects) {
  const float* logits = kRanked ? find(layers, "scores", kQueries) : find(layers, "logits", kQueries * kLogits);
  const auto* labels = find<std::int64_t>(layers, "labels", kQueries, kInt64);
  const float* boxes = find(layers, "boxes", kQueries * 4);
  const auto& thresholds = settings.perClassPreclusterThreshold;
  if (!logits || !boxes || (kRanked && !labels) || thresholds.size() < kClasses) return false;

  std::vector<float> scores(std::max(kLogits, kClasses));
  for (unsigned query = 0; query < kQueries; ++query) {
    auto object = to_object(boxes + 4 * query, network);
    if (!(object.width > 0 && object.height > 0)) continue;
    if (kRanked) {
      for (unsigned index = 0; index < kClasses; ++index) scores[index] = labels[query] == index ? logits[query] : 0;
    } else {
      to_scores(logits + query * kLogits, scores);
    }
    const unsigned best = std::max_element(scores.begin(), scores.begin() + kClasses) - scores.begin();
    for (unsigned index = 0; index < kClasses; ++index) {
      if (scores[index] > thresholds[index] && (index == best || !kBestClassOnly)) {
        object.classId = index;
        object.detectionConfidence = scores[index];
        objects.push_back(object);
      }
    }
  }
  std::stable_sort(objects.begin(), objects.end(), [](const auto& one, const auto& other) {
    return one.detectionConfidence > other.detectionConfidence;
  });
  if (objects.size() > kQueries) objects.resize(kQueries);
  return true;
}

CHECK_CUSTOM_PARSE_FUNC_PROTOTYPE(vitexport_parse_boxes)

// nvinfer calls this once, for the inputs that are no image. It scales boxes from the network's pixels itself.
extern "C" bool NvDsInferInitializeInputLayers(const std::vector<NvDsInferLayerInfo>& layers,
                                               const NvDsInferNetworkInfo& network, unsigned largest_batch) {
  auto* sizes = find<std::int64_t>(layers, "orig_target_sizes", 2, kInt64);
  for (unsigned at = 0; sizes && at < 2 * largest_batch; ++at) sizes[at] = at % 2 ? network.height : network.width;
  return sizes || layers.empty();
}

// Tells whether some Python dicts still hold the very same objects. The fused step asks before every token, when
// streaming the weights has emptied the caches, so this compares addresses and never touches the objects.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace packweight {

class DictSnapshot {
 public:
  // The caller keeps the list of dicts alive and unchanged.
  explicit DictSnapshot(nanobind::list dicts) {
    for (nanobind::handle dict : dicts) {
      dicts_.push_back(nanobind::cast<nanobind::dict>(dict).ptr());
      for_each_item(dicts_.back(), [&](PyObject* object) { objects_.push_back(object); });
    }
  }

  bool holds() const {
    size_t seen = 0;
    bool same = true;
    for (size_t i = 0; i < dicts_.size(); ++i) {
      __builtin_prefetch(dicts_[std::min(i + 8, dicts_.size() - 1)]);
      for_each_item(dicts_[i], [&](PyObject* object) { same &= seen < objects_.size() && objects_[seen++] == object; });
    }
    return same && seen == objects_.size();
  }

 private:
  // Visits each key and value, and then null.
  static void for_each_item(PyObject* dict, auto visit) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Size(dict) && PyDict_Next(dict, &position, &key, &value);)
      visit(key), visit(value);
    visit(nullptr);
  }

  std::vector<PyObject*> dicts_, objects_;
};

}  // namespace packweight

// Times Ceres on a 3D g2o pose graph or a BAL problem:
//   ceres_driver {g2o|bal|bal-sparse|bal-iterative} FILE ITERATIONS THREADS [RADIUS COST SECONDS]
// The solvers for BAL are the dense, the sparse and the iterative Schur complement. Given the last three
// arguments, it starts with that trust region and stops at that cost. After that time it gives up, and prints {}.
#include <ceres/ceres.h>
#include <ceres/rotation.h>
#include <Eigen/Dense>
#include <chrono>
#include <fstream>
#include <map>
#include <sstream>
#include <thread>
using Q = Eigen::Quaterniond;
using V3 = Eigen::Vector3d;
using M6 = Eigen::Matrix<double, 6, 6>;

struct Edge {
  V3 t;
  Q q;
  M6 w;
  template <class T>
  bool operator()(const T* a, const T* b, T* out) const {
    using QT = Eigen::Quaternion<T>;
    using VT = Eigen::Matrix<T, 3, 1>;
    QT back = QT(a + 3).conjugate(), undo = q.conjugate().cast<T>();
    Eigen::Matrix<T, 6, 1> e;
    e << undo * (back * (VT(b) - VT(a)) - t.cast<T>()), T(2) * (undo * back * QT(b + 3)).vec();
    Eigen::Map<Eigen::Matrix<T, 6, 1>> r(out);
    r = w * e;
    return true;
  }
};

struct Pixel {
  double u, v;
  template <class T>
  bool operator()(const T* c, const T* x, T* out) const {
    T p[3];
    ceres::AngleAxisRotatePoint(c, x, p);
    T z = -(p[2] + c[5]), a = (p[0] + c[3]) / z, b = (p[1] + c[4]) / z, s = a * a + b * b;
    T gain = c[6] * (1.0 + s * (c[7] + s * c[8]));
    out[0] = gain * a - u;
    out[1] = gain * b - v;
    return true;
  }
};

struct Goal : ceres::IterationCallback {
  double cost = -1;
  ceres::CallbackReturnType operator()(const ceres::IterationSummary& s) override {
    return s.step_is_successful && s.cost <= cost ? ceres::SOLVER_TERMINATE_SUCCESSFULLY : ceres::SOLVER_CONTINUE;
  }
};

// Ceres looks at its own time limit only between iterations, and one of those may take minutes.
void give_up_after(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  puts("{}");
  fflush(stdout);
  std::_Exit(0);
}

int main(int argc, char** argv) {
  const std::string method = argv[1];
  std::ifstream in(argv[2]);
  ceres::Problem problem;
  ceres::Solver::Options o;
  std::map<int, std::array<double, 7>> poses;
  std::vector<double> x;
  if (method == "g2o") {
    for (std::string line, tag; std::getline(in, line);) {
      std::istringstream s(line);
      int i, j;
      if (!(s >> tag >> i)) continue;
      if (tag == "VERTEX_SE3:QUAT") {
        for (double& v : poses[i]) s >> v;
        Eigen::Map<Q>(poses[i].data() + 3).normalize();
      } else if (tag == "EDGE_SE3:QUAT") {
        auto* e = new Edge;
        M6 info;
        s >> j >> e->t[0] >> e->t[1] >> e->t[2] >> e->q.x() >> e->q.y() >> e->q.z() >> e->q.w();
        for (int r = 0; r < 6; ++r)
          for (int c = r; c < 6; ++c) {
            s >> info(r, c);
            info(c, r) = info(r, c);
          }
        e->q.normalize();
        e->w = info.llt().matrixU();
        problem.AddResidualBlock(new ceres::AutoDiffCostFunction<Edge, 6, 7, 7>(e), nullptr, poses[i].data(),
                                 poses[j].data());
      }
    }
    auto* se3 = new ceres::ProductManifold<ceres::EuclideanManifold<3>, ceres::EigenQuaternionManifold>();
    for (auto& p : poses) problem.SetManifold(p.second.data(), se3);
    problem.SetParameterBlockConstant(poses.begin()->second.data());
    o.linear_solver_type = ceres::SPARSE_NORMAL_CHOLESKY;
    o.initial_trust_region_radius = 1e8;
  } else {
    int nc, np, n;
    in >> nc >> np >> n;
    x.resize(9 * nc + 3 * np);
    for (int k = 0, c, p; k < n; ++k) {
      auto* e = new Pixel;
      in >> c >> p >> e->u >> e->v;
      problem.AddResidualBlock(new ceres::AutoDiffCostFunction<Pixel, 2, 9, 3>(e), nullptr, &x[9 * c],
                               &x[9 * nc + 3 * p]);
    }
    for (double& v : x) in >> v;
    o.linear_solver_type = method == "bal"          ? ceres::DENSE_SCHUR
                           : method == "bal-sparse" ? ceres::SPARSE_SCHUR
                                                    : ceres::ITERATIVE_SCHUR;
    o.preconditioner_type = ceres::SCHUR_JACOBI;
    // Ceres is told which blocks are the points, which spares it the search for them.
    o.linear_solver_ordering = std::make_shared<ceres::ParameterBlockOrdering>();
    for (int i = 0; i < 9 * nc + 3 * np; i += i < 9 * nc ? 9 : 3)
      if (problem.HasParameterBlock(&x[i])) o.linear_solver_ordering->AddElementToGroup(&x[i], i < 9 * nc);
    if (method == "bal") o.dense_linear_algebra_library_type = ceres::LAPACK;
  }
  Goal goal;
  if (argc > 7) {
    o.initial_trust_region_radius = atof(argv[5]);
    goal.cost = atof(argv[6]);
    std::thread(give_up_after, atof(argv[7])).detach();
  }
  o.callbacks.push_back(&goal);
  o.max_num_iterations = atoi(argv[3]);
  o.num_threads = atoi(argv[4]);
  o.function_tolerance = o.gradient_tolerance = o.parameter_tolerance = 0;
  ceres::Solver::Summary s;
  ceres::Solve(o, &problem, &s);
  printf(
      "{\"seconds\": %.4f, \"iterations\": %d, \"initial\": %.6f, \"final\": %.6f, \"linear\": %.4f, "
      "\"jacobians\": %.4f}\n",
      s.total_time_in_seconds, int(s.iterations.size()) - 1, s.initial_cost, s.final_cost,
      s.linear_solver_time_in_seconds, s.jacobian_evaluation_time_in_seconds);
}

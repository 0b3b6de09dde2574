package hostler.yarn;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.UUID;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.Container;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.launcher.ContainerLaunch;
import org.apache.hadoop.yarn.server.nodemanager.executor.ContainerStartContext;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** What both executors add to Hadoop's: a lease for each launch. It ends with the process. */
final class Adapter {
  private static final Logger LOG = LoggerFactory.getLogger(Adapter.class);

  /** By these YARN's own plugins let an application choose. The rest may hold secrets. */
  private static final String[] VARIABLES = {"NVIDIA_TOPO_POLICY", "REQUESTED_FPGA_IP_ID"};

  private final Daemon daemon;
  private final Capacity capacity;
  final Rounds rounds;

  /** Before the NodeManager reads what it has to offer. */
  Adapter(Context context) throws IOException {
    Configuration conf = context.getConf();
    refuseOwnPlugins(conf);
    daemon = new Daemon(conf);
    capacity = new Capacity(conf, daemon.timeoutMs);
    rounds = new Rounds(context, daemon, capacity);
    capacity.configure(conf, rounds.ask().resources);
  }

  private static void refuseOwnPlugins(Configuration conf) throws IOException {
    if (!conf.getTrimmed(YarnConfiguration.NM_RESOURCE_PLUGINS, "").isEmpty()
        || conf.getBoolean(YarnConfiguration.NM_PLUGGABLE_DEVICE_FRAMEWORK_ENABLED, false)) {
      throw new IOException(
          "Hostler and YARN's own device plugins would hand out the same devices: remove "
              + YarnConfiguration.NM_RESOURCE_PLUGINS
              + " and "
              + YarnConfiguration.NM_PLUGGABLE_DEVICE_FRAMEWORK_ENABLED);
    }
  }

  /** The devices that the ResourceManager has counted for a container, by resource type. */
  Map<String, Long> wanted(Container container) {
    Map<String, Long> wanted = new TreeMap<>();
    for (String type : capacity.types) {
      long count = container.getResource().getResourceValue(type);
      if (count > 0) {
        wanted.put(type, count);
      }
    }
    return wanted;
  }

  /** The message of what it throws is the diagnostic that the application gets. */
  void prepare(ContainerStartContext start) throws IOException {
    Container container = start.getContainer();
    String key = UUID.randomUUID().toString();
    List<String> launch = daemon.command("launch");
    try {
      launch.addAll(admission(start, key));
    } catch (IOException e) {
      throw cannotStart(container, e);
    }
    // YARN puts the end of this file in the diagnostics.
    Path log = new Path(container.getLogDir(), ContainerLaunch.CONTAINER_PRE_LAUNCH_STDERR);
    LaunchScript.rewrite(
        start.getNmPrivateContainerScriptPath(), launch, key, log.toUri().getPath());
  }

  /**
   * Returns once the container's devices are free, which takes a while if Docker is slow to stop
   * their last container.
   */
  void prepareForDocker(ContainerStartContext start) throws IOException {
    List<String> flags = request(start);
    flags.add("--docker");
    String commands;
    try {
      commands = daemon.ready(daemon.lease(flags, UUID.randomUUID().toString()));
    } catch (IOException e) {
      throw cannotStart(start.getContainer(), e);
    }
    LaunchScript.rewriteForDocker(start.getNmPrivateContainerScriptPath(), commands);
  }

  private static IOException cannotStart(Container container, IOException cause) {
    return new IOException(
        "Hostler cannot start " + container.getContainerId() + ": " + cause.getMessage(), cause);
  }

  /** The flags on which {@code hostler yarn launch} lets the container start. */
  private List<String> admission(ContainerStartContext start, String key) throws IOException {
    Container container = start.getContainer();
    List<String> admission = new ArrayList<>();
    try {
      admission.add("--lease=" + daemon.lease(request(start), key));
    } catch (Daemon.Unavailable e) {
      List<String> nodes = rounds.nodes();
      if (!wanted(container).isEmpty() || nodes.isEmpty()) {
        throw e;
      }
      LOG.warn("{} starts only if it is fenced: {}", container.getContainerId(), e.getMessage());
      nodes.forEach(node -> admission.add("--denied=" + node));
    }
    return admission;
  }

  private List<String> request(ContainerStartContext start) {
    Container container = start.getContainer();
    List<String> flags = new ArrayList<>();
    flags.add("--container=" + container.getContainerId());
    flags.add("--application=" + start.getAppId());
    flags.add("--user=" + start.getUser());
    wanted(container).forEach((type, count) -> flags.add("--resource=" + type + "=" + count));
    Map<String, String> environment = container.getLaunchContext().getEnvironment();
    for (String name : VARIABLES) {
      if (environment.containsKey(name)) {
        flags.add("--variable=" + name + "=" + environment.get(name));
      }
    }
    return flags;
  }
}

package hostler.yarn;

import java.util.Collections;
import java.util.Map;
import java.util.function.Predicate;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.NodeManager;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.Container;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.privileged.PrivilegedOperationExecutor;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.resources.CGroupsHandler;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.resources.ResourceHandler;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.runtime.docker.DockerRunCommand;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.runtime.docker.DockerVolumeCommand;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.DockerCommandPlugin;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.NodeResourceUpdaterPlugin;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.ResourcePlugin;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.ResourcePluginManager;
import org.apache.hadoop.yarn.server.nodemanager.webapp.dao.NMResourceInfo;

/**
 * Names a container's lease in its {@code docker run}, which only a resource plugin may change.
 *
 * <p>container-executor cuts every value at its first "=", and a CDI name has one. The command
 * therefore asks for the device {@code hostler:CONTAINER}, and hostler-yarn-docker spells that out.
 */
final class DockerDevices implements ResourcePlugin, DockerCommandPlugin {
  private static final String NAME = "hostler";

  private final Predicate<Container> hasDevices;

  private DockerDevices(Predicate<Container> hasDevices) {
    this.hasDevices = hasDevices;
  }

  /** YARN's own manager takes no plugin of ours. It has none, or the adapter would not start. */
  static void install(Context context, Predicate<Container> hasDevices) {
    Map<String, ResourcePlugin> plugins =
        Collections.singletonMap(NAME, new DockerDevices(hasDevices));
    ResourcePluginManager manager =
        new ResourcePluginManager() {
          @Override
          public Map<String, ResourcePlugin> getNameToPlugins() {
            return plugins;
          }
        };
    ((NodeManager.NMContext) context).setResourcePluginManager(manager);
  }

  @Override
  public void updateDockerRunCommand(DockerRunCommand run, Container container) {
    if (hasDevices.test(container)) {
      run.addDevice(NAME, container.getContainerId().toString());
    }
  }

  @Override
  public DockerCommandPlugin getDockerCommandPluginInstance() {
    return this;
  }

  // YARN takes null to mean that a plugin has no such part.

  @Override
  public DockerVolumeCommand getCreateDockerVolumeCommand(Container container) {
    return null;
  }

  @Override
  public DockerVolumeCommand getCleanupDockerVolumesCommand(Container container) {
    return null;
  }

  @Override
  public ResourceHandler createResourceHandler(
      Context context, CGroupsHandler cgroups, PrivilegedOperationExecutor executor) {
    return null;
  }

  @Override
  public NodeResourceUpdaterPlugin getNodeResourceHandlerInstance() {
    return null;
  }

  @Override
  public NMResourceInfo getNMResourceInfo() {
    return null;
  }

  @Override
  public void initialize(Context context) {}

  @Override
  public void cleanup() {}
}

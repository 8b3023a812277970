package plugin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/sluice-proxy/sluice/pkg/internal/app/probing"
)

const (
	servicePort = 80
	// startTimeout allows for pulling the image.
	startTimeout = 2 * time.Minute
	// podLifetime makes the kubelet stop the probe pods if the plugin is killed before it can delete them.
	podLifetime = 15 * time.Minute
	nameLabel   = "sluice/check-pod"
)

// stage is the namespace of a check, and what is in it.
type stage struct {
	*check
	namespace string
	sites     []*site
	// empty has no endpoints.
	empty *corev1.Service
}

// site is what one node has: a server pod with its Service, and a client in the node's own network.
type site struct {
	node           *corev1.Node
	server, onHost *corev1.Pod
	service        *corev1.Service
}

func (c *check) openStage(ctx context.Context) (*stage, error) {
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{
		GenerateName: "sluice-check-",
		// Only this Pod Security level admits a pod with hostNetwork.
		Labels: map[string]string{
			"pod-security.kubernetes.io/enforce": "privileged", "app.kubernetes.io/name": "sluice-check",
		},
	}}
	// An interrupt must not cancel this request: the server might still make the namespace, and the plugin would never
	// learn the name to delete.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.timeout)
	defer cancel()
	if err := c.send(ctx, http.MethodPost, "/api/v1/namespaces", namespace); err != nil {
		return nil, fmt.Errorf("make a namespace for the probes: %w", err)
	}
	return &stage{check: c, namespace: namespace.Name}, nil
}

func (s *stage) path(resource string) string { return "/api/v1/namespaces/" + s.namespace + resource }

// remove deletes the namespace, even if an interrupt has cancelled ctx.
func (s *stage) remove(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.timeout)
	defer cancel()
	if err := s.send(ctx, http.MethodDelete, s.path(""), nil); err != nil {
		return fmt.Errorf("the namespace %s is left for you to delete: %w", s.namespace, err)
	}
	return nil
}

func (s *stage) populate(ctx context.Context, nodes []corev1.Node) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout+s.timeout)
	defer cancel()
	if err := s.prepareAccount(ctx); err != nil {
		return err
	}
	s.empty = newService("empty")
	if err := s.send(ctx, http.MethodPost, s.path("/services"), s.empty); err != nil {
		return fmt.Errorf("make a Service: %w", err)
	}
	for i := range nodes {
		name := fmt.Sprint("server-", i)
		site := &site{
			node: &nodes[i], server: s.newPod(name, &nodes[i], "serve"),
			onHost: s.newPod(fmt.Sprint("host-", i), &nodes[i], "wait"),
		}
		site.onHost.Spec.HostNetwork, site.onHost.Spec.DNSPolicy = true, corev1.DNSClusterFirstWithHostNet
		s.sites = append(s.sites, site)
		if err := errors.Join(s.send(ctx, http.MethodPost, s.path("/pods"), site.server),
			s.send(ctx, http.MethodPost, s.path("/pods"), site.onHost)); err != nil {
			return fmt.Errorf("make the probe pods: %w", err)
		}
		if err := s.expose(ctx, site, i); err != nil {
			return fmt.Errorf("make a Service: %w", err)
		}
	}
	return s.awaitPods(ctx)
}

// prepareAccount copies the DaemonSet's pull secrets into the namespace, and makes the default service account. Pods
// are refused until that account exists, and its controller may be slow to make it.
func (s *stage) prepareAccount(ctx context.Context) error {
	for _, reference := range s.template.ImagePullSecrets {
		var secret corev1.Secret
		err := s.get(ctx, "/api/v1/namespaces/"+s.options.namespace+"/secrets/"+reference.Name, nil, &secret)
		secret.ObjectMeta = metav1.ObjectMeta{Name: reference.Name}
		if err == nil {
			err = s.send(ctx, http.MethodPost, s.path("/secrets"), &secret)
		}
		if err != nil {
			fmt.Fprintf(s.progress, "Going on without the pull secret %s: %v\n", reference.Name, err)
		}
	}
	err := s.send(ctx, http.MethodPost, s.path("/serviceaccounts"), &corev1.ServiceAccount{
		ObjectMeta: metav1.ObjectMeta{Name: "default"},
	})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("make a service account: %w", err)
	}
	return nil
}

func (s *stage) newPod(name string, node *corev1.Node, role string) *corev1.Pod {
	const nobody = 65534
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{nameLabel: name}},
		Spec: corev1.PodSpec{
			NodeName: node.Name, Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
			ImagePullSecrets: s.template.ImagePullSecrets, AutomountServiceAccountToken: new(false),
			ActiveDeadlineSeconds: new(int64(podLifetime.Seconds())), TerminationGracePeriodSeconds: new(int64(1)),
			Containers: []corev1.Container{{
				Name: containerName, Image: s.image, ImagePullPolicy: corev1.PullIfNotPresent,
				Command: []string{"sluice", "check-agent", role},
				Resources: corev1.ResourceRequirements{
					Requests: corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("16Mi")},
				},
				SecurityContext: &corev1.SecurityContext{
					RunAsUser: new(int64(nobody)), AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
					Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
				},
			}},
		},
	}
}

func newService(name string) *corev1.Service {
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.ServiceSpec{
			Selector: map[string]string{nameLabel: name}, IPFamilyPolicy: new(corev1.IPFamilyPolicyPreferDualStack),
		},
	}
	for _, protocol := range []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP} {
		service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{
			Name: strings.ToLower(string(protocol)), Protocol: protocol, Port: servicePort,
			TargetPort: intstr.FromInt32(probing.Port),
		})
	}
	return service
}

// expose gives the site's server every kind of frontend. No controller knows the load balancer's class, so no cloud
// makes one. Its addresses, like the external ones, are from the ranges that are set aside for tests and examples.
func (s *stage) expose(ctx context.Context, site *site, index int) error {
	service := newService(site.server.Name)
	service.Spec.Type, service.Spec.LoadBalancerClass = corev1.ServiceTypeLoadBalancer, new("sluice.invalid/check")
	service.Spec.ExternalIPs = testAddresses(s.empty, 2*index+1)
	err := s.send(ctx, http.MethodPost, s.path("/services"), service)
	// Many clusters forbid external IPs.
	if apierrors.IsForbidden(err) || apierrors.IsInvalid(err) {
		service.Spec.ExternalIPs = nil
		err = s.send(ctx, http.MethodPost, s.path("/services"), service)
	}
	site.service = service
	if err != nil {
		return err
	}
	balanced := service.DeepCopy()
	balanced.ResourceVersion = ""
	for _, address := range testAddresses(service, 2*index+2) {
		balanced.Status.LoadBalancer.Ingress = append(balanced.Status.LoadBalancer.Ingress,
			corev1.LoadBalancerIngress{IP: address})
	}
	err = s.send(ctx, http.MethodPut, s.path("/services/"+service.Name+"/status"), balanced)
	if apierrors.IsForbidden(err) {
		return nil
	}
	site.service = balanced
	return err
}

// testAddresses returns the nth address of each family that the Service has.
func testAddresses(service *corev1.Service, nth int) (addresses []string) {
	for _, family := range service.Spec.IPFamilies {
		if family == corev1.IPv4Protocol {
			addresses = append(addresses, fmt.Sprintf("198.19.%d.%d", 200+nth/250, 1+nth%250))
		} else {
			addresses = append(addresses, fmt.Sprintf("2001:db8:51ce::%x", nth))
		}
	}
	return addresses
}

// awaitPods returns no error for pods that do not start. The matrix names them.
func (s *stage) awaitPods(ctx context.Context) error {
	const poll = 500 * time.Millisecond
	err := wait.PollUntilContextTimeout(ctx, poll, startTimeout, true, func(ctx context.Context) (bool, error) {
		var pods corev1.PodList
		if err := s.get(ctx, s.path("/pods"), nil, &pods); err != nil {
			return false, err
		}
		for _, site := range s.sites {
			for _, pod := range []*corev1.Pod{site.server, site.onHost} {
				if at := slices.IndexFunc(pods.Items, func(p corev1.Pod) bool { return p.Name == pod.Name }); at >= 0 {
					*pod = pods.Items[at]
				}
			}
		}
		return !slices.ContainsFunc(pods.Items, func(p corev1.Pod) bool { return !isRunning(&p) && !willNotStart(&p) }), nil
	})
	if wait.Interrupted(err) {
		return ctx.Err()
	}
	return err
}

func willNotStart(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodFailed ||
		slices.Contains([]string{"ImagePullBackOff", "InvalidImageName", "CrashLoopBackOff"}, whyNotRunning(pod))
}

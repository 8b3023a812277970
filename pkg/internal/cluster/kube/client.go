// Package kube talks to the API server. It knows only the few kinds that sluice
// reads and writes, which keeps the generated clientset out of the binary.
package kube

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/flowcontrol"
)

// kube-proxy's rate limit, which applies where Options has none.
const (
	defaultQPS   = 5
	defaultBurst = 10
)

// Scheme knows every kind that a Client can send or receive.
var Scheme = newScheme()

var codecs = serializer.NewCodecFactory(Scheme)

func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	utilruntime.Must(errors.Join(corev1.AddToScheme(scheme), discoveryv1.AddToScheme(scheme),
		networkingv1.AddToScheme(scheme)))
	return scheme
}

// Options say where the API server is and how to speak to it.
type Options struct {
	// With neither Kubeconfig nor Master, the pod's service account is used.
	Kubeconfig, Master string
	// QPS and Burst limit each Client. Zero means kube-proxy's default, and a
	// negative QPS means no limit.
	QPS   float32
	Burst int
	// ContentType is protobuf when empty.
	ContentType, AcceptContentTypes string
	UserAgent                       string
}

// Config finds the API server and the credentials for it.
func Config(options Options) (*rest.Config, error) {
	config, err := load(options)
	if err != nil {
		return nil, err
	}
	config.QPS, config.Burst = options.QPS, options.Burst
	config.ContentType, config.AcceptContentTypes = options.ContentType, options.AcceptContentTypes
	config.UserAgent = options.UserAgent
	return config, nil
}

func load(options Options) (*rest.Config, error) {
	if options.Kubeconfig == "" && options.Master == "" {
		config, err := rest.InClusterConfig()
		if errors.Is(err, rest.ErrNotInCluster) {
			return nil, errors.New("find the API server: not running in a pod (pass --kubeconfig, --master or --manifests)")
		}
		if err != nil {
			return nil, fmt.Errorf("read the pod's service account: %w", err)
		}
		return config, nil
	}
	// client-go's deferred loader is avoided, because it silently uses the pod's service account if the file is empty.
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: options.Kubeconfig}).Load()
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	var overrides clientcmd.ConfigOverrides
	overrides.ClusterInfo.Server = options.Master
	config, err := clientcmd.NewDefaultClientConfig(*file, &overrides).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, fmt.Errorf("kubeconfig %s names no API server (check its current-context)", options.Kubeconfig)
	}
	if err != nil {
		return nil, fmt.Errorf("use kubeconfig %s: %w", options.Kubeconfig, err)
	}
	return config, nil
}

// Client is one node's link to the API server. It shares neither its connection
// nor its rate limit with any other Client.
type Client struct {
	Core, Discovery, Networking *rest.RESTClient
}

// NewClient makes a Client. It does not contact the server.
func NewClient(config *rest.Config) (*Client, error) {
	config = rest.CopyConfig(config)
	config.NegotiatedSerializer = codecs.WithoutConversion()
	config.RateLimiter = rateLimiter(config)
	if config.ContentType == "" {
		config.ContentType = runtime.ContentTypeProtobuf
	}
	if config.Dial == nil {
		// client-go shares one transport between configurations, unless they bring a dialer.
		config.Dial = (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	}
	connection, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("set up the connection to %s: %w", config.Host, err)
	}
	core, coreErr := groupClient(*config, connection, corev1.SchemeGroupVersion)
	discovery, discoveryErr := groupClient(*config, connection, discoveryv1.SchemeGroupVersion)
	networking, networkingErr := groupClient(*config, connection, networkingv1.SchemeGroupVersion)
	if err := errors.Join(coreErr, discoveryErr, networkingErr); err != nil {
		return nil, err
	}
	return &Client{Core: core, Discovery: discovery, Networking: networking}, nil
}

func rateLimiter(config *rest.Config) flowcontrol.RateLimiter {
	qps, burst := config.QPS, config.Burst
	if qps < 0 {
		return flowcontrol.NewFakeAlwaysRateLimiter()
	}
	if qps == 0 {
		qps = defaultQPS
	}
	if burst <= 0 {
		burst = defaultBurst
	}
	return flowcontrol.NewTokenBucketRateLimiter(qps, burst)
}

func groupClient(config rest.Config, connection *http.Client, group schema.GroupVersion) (*rest.RESTClient, error) {
	config.GroupVersion, config.APIPath = &group, "/apis"
	if group.Group == "" {
		config.APIPath = "/api"
	}
	client, err := rest.RESTClientForConfigAndClient(&config, connection)
	if err != nil {
		return nil, fmt.Errorf("set up the client for %s: %w", group, err)
	}
	return client, nil
}

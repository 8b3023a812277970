// Package synthetic makes up Services in any number, for load tests.
package synthetic

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// Label marks every object that this package makes.
const Label = "sluice/synthetic"

const (
	perSlice = 1000 // the most that the API takes
	writers  = 32
)

// The endpoints lie in the range that is set aside for benchmarks, 198.18.0.0/15.
const endpointBase, endpointRange = 198<<24 | 18<<16, 1 << 17

// Set is a number of Services, each with the same number of endpoints.
type Set struct {
	Namespace           string
	Services, Endpoints int
	// FirstIP is the first cluster IP. If it is invalid, the API server picks them.
	FirstIP netip.Addr
}

func address(number uint32) string {
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, number))).String()
}

func (s Set) meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Namespace: s.Namespace, Labels: map[string]string{Label: "true"}}
}

// Service returns the ith Service.
func (s Set) Service(i int) *corev1.Service {
	service := &corev1.Service{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Service"}, ObjectMeta: s.meta(fmt.Sprint("synthetic-", i)),
		Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Name: "http", Port: 80}}},
	}
	if s.FirstIP.IsValid() {
		service.Spec.ClusterIP = address(binary.BigEndian.Uint32(s.FirstIP.AsSlice()) + uint32(i))
	}
	return service
}

// Slices returns the ith Service's endpoints. Each generation has one other than the last.
func (s Set) Slices(i, generation int) (slices []*discoveryv1.EndpointSlice) {
	for n := range s.Endpoints {
		if n%perSlice == 0 {
			slice := &discoveryv1.EndpointSlice{
				TypeMeta:    metav1.TypeMeta{APIVersion: "discovery.k8s.io/v1", Kind: "EndpointSlice"},
				ObjectMeta:  s.meta(fmt.Sprintf("synthetic-%d-%d", i, len(slices))),
				AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{
					{Name: new("http"), Port: new(int32(8080))},
				},
			}
			slice.Labels[discoveryv1.LabelServiceName] = fmt.Sprint("synthetic-", i)
			slices = append(slices, slice)
		}
		last := slices[len(slices)-1]
		number := i*s.Endpoints + n
		if n == 0 {
			number -= generation % (endpointRange - s.Endpoints)
		}
		last.Endpoints = append(last.Endpoints, discoveryv1.Endpoint{
			Addresses: []string{address(endpointBase + uint32(number)%endpointRange)},
		})
	}
	return slices
}

// Write writes the set as a manifest, in JSON.
func (s Set) Write(w io.Writer) error {
	buffered := bufio.NewWriter(w)
	encoder := json.NewEncoder(buffered)
	var err error
	for i := 0; i < s.Services && err == nil; i++ {
		err = encoder.Encode(s.Service(i))
		for _, slice := range s.Slices(i, 0) {
			err = errors.Join(err, encoder.Encode(slice))
		}
	}
	return errors.Join(err, buffered.Flush())
}

// Cluster is an API server to put a Set in.
type Cluster struct {
	Set
	client *rest.RESTClient
}

// In connects to the API server of a kubeconfig. adjust may change how.
func (s Set) In(kubeconfig string, adjust func(*rest.Config)) (*Cluster, error) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, err
	}
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, corev1.SchemeGroupVersion)
	config.QPS, config.NegotiatedSerializer = -1, serializer.NewCodecFactory(scheme).WithoutConversion()
	if adjust != nil {
		adjust(config)
	}
	client, err := rest.UnversionedRESTClientFor(config)
	return &Cluster{s, client}, err
}

func (c *Cluster) services() string { return "/api/v1/namespaces/" + c.Namespace + "/services" }

func (c *Cluster) slices() string {
	return "/apis/discovery.k8s.io/v1/namespaces/" + c.Namespace + "/endpointslices"
}

func send(ctx context.Context, request *rest.Request, object runtime.Object) error {
	body, err := json.Marshal(object)
	if err != nil {
		return err
	}
	err = request.SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Do(ctx).Error()
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

// Create creates the objects that do not exist yet.
func (c *Cluster) Create(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(writers)
	for i := 0; i < c.Services && ctx.Err() == nil; i++ {
		group.Go(func() error {
			err := send(ctx, c.client.Post().AbsPath(c.services()), c.Service(i))
			for _, slice := range c.Slices(i, 0) {
				err = errors.Join(err, send(ctx, c.client.Post().AbsPath(c.slices()), slice))
			}
			return err
		})
	}
	return group.Wait()
}

// Change replaces one endpoint of the ith Service.
func (c *Cluster) Change(ctx context.Context, i, generation int) error {
	slice := c.Slices(i, generation)[0]
	return send(ctx, c.client.Put().AbsPath(c.slices(), slice.Name), slice)
}

// Delete removes every synthetic object of the namespace.
func (c *Cluster) Delete(ctx context.Context) error {
	remove := func(path string) error {
		return c.client.Delete().AbsPath(path).Param("labelSelector", Label).Do(ctx).Error()
	}
	return errors.Join(remove(c.services()), remove(c.slices()))
}

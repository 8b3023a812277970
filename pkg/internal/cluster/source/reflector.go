package source

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/clock"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// reconnect spaces out the attempts on an API server that fails. With the jitter
// they end up 10 to 20 s apart, which spreads a large cluster's nodes.
var reconnect = wait.Backoff{
	Duration: 250 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 10 * time.Second, Steps: math.MaxInt32,
}

const (
	// calmAfter is how long a watch must last for the back-off to start afresh.
	calmAfter = 2 * time.Minute
	// listTimeout gives up on a server that accepts a list and never ends it. The
	// server's own limit is one minute by default.
	listTimeout = 3 * time.Minute
)

// query narrows a list or a watch.
type query struct {
	labels, fields string
}

// follow lists and watches one kind until ctx ends.
func follow[A any, P APIObject[A], T any](
	ctx context.Context, k Kind[A, P, T], client *rest.RESTClient, q query, nodeName string, progress *progress,
) {
	requests := &requester{client: client, resource: k.Resource, query: q, progress: progress}
	lister := cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{ListWithContextFunc: requests.list,
		WatchFuncWithContext: requests.watch}, requests)
	store := &forwarder[A, P, T]{kind: k, nodeName: nodeName, progress: progress}
	backoff := reconnect
	reflector := cache.NewReflectorWithOptions(lister, P(new(A)), store, cache.ReflectorOptions{
		Name: string(k.Resource), Backoff: &backoff,
	})
	// The reflector's own Run would log a missing RBAC grant as an error for ever. This loop ends only when ctx does,
	// so its error can be ignored.
	_ = reconnect.DelayWithReset(clock.RealClock{}, calmAfter).Until(ctx, true, true,
		func(ctx context.Context) (bool, error) {
			if err := reflector.ListAndWatchWithContext(ctx); err != nil {
				progress.log.Debug("watch ended", "resource", k.Resource, "error", err)
			}
			return false, nil
		})
}

// requester makes a reflector's requests, and tells progress how they went.
type requester struct {
	client   *rest.RESTClient
	resource Resource
	query    query
	progress *progress
}

// IsWatchListSemanticsUnSupported makes the reflector ask for one list, which is
// much quicker than a stream of single objects, and which every server can give.
func (*requester) IsWatchListSemanticsUnSupported() bool { return true }

func (r *requester) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	list, err := r.request(options).Timeout(listTimeout).Do(ctx).Get()
	r.report(ctx, err)
	return list, err
}

func (r *requester) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.Watch = true
	// The reflector retries with a back-off. Retries inside the request would hide a silent server for minutes.
	events, err := r.request(options).MaxRetries(0).Watch(ctx)
	// After a timeout or an EOF, client-go returns no error, and a watch that has already ended.
	if _, began := events.(*watch.StreamWatcher); err == nil && !began {
		r.report(ctx, errors.New("the API server did not answer"))
		return events, nil
	}
	r.report(ctx, err)
	if err == nil {
		r.progress.watching(r.resource)
	}
	return events, err
}

func (r *requester) request(options metav1.ListOptions) *rest.Request {
	options.LabelSelector, options.FieldSelector = r.query.labels, r.query.fields
	plural, _, _ := strings.Cut(string(r.resource), ".")
	return r.client.Get().Resource(plural).SpecificallyVersionedParams(&options, metav1.ParameterCodec,
		metav1.SchemeGroupVersion)
}

// report passes on any error but an expired version, which only calls for a new list.
func (r *requester) report(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil && !apierrors.IsResourceExpired(err) {
		r.progress.failed(r.resource, err)
	}
}

// forwarder is a reflector's store that stores nothing. It reduces each object to the fields that sluice needs and puts
// those in the inbox, so the full object can be garbage-collected at once.
type forwarder[A any, P APIObject[A], T any] struct {
	kind     Kind[A, P, T]
	nodeName string
	progress *progress
}

func (f *forwarder[A, P, T]) Add(item any) error    { return f.forward(item, true) }
func (f *forwarder[A, P, T]) Update(item any) error { return f.forward(item, true) }
func (f *forwarder[A, P, T]) Delete(item any) error { return f.forward(item, false) }
func (f *forwarder[A, P, T]) Resync() error         { return nil }

func (f *forwarder[A, P, T]) forward(item any, exists bool) error {
	key, value, err := f.slim(item)
	if err != nil {
		return err
	}
	if !exists {
		value = nil
	}
	f.progress.inbox.Put(func(changes *Changes) { f.kind.Delta(changes).Set(key, value) })
	return nil
}

func (f *forwarder[A, P, T]) Replace(items []any, _ string) error {
	whole := Delta[T]{Items: make(map[object.Key]*T, len(items)), Whole: true}
	for _, item := range items {
		key, value, err := f.slim(item)
		if err != nil {
			f.progress.failed(f.kind.Resource, err)
			return err
		}
		whole.Set(key, value)
	}
	f.progress.listed(f.kind.Resource, func(changes *Changes) { *f.kind.Delta(changes) = whole })
	return nil
}

func (f *forwarder[A, P, T]) slim(item any) (object.Key, *T, error) {
	full, ok := item.(P)
	if !ok {
		return object.Key{}, nil, fmt.Errorf("the server sent a %T", item)
	}
	return KeyOf(full), f.kind.Read(full, f.nodeName), nil
}
